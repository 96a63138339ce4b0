"""Serves MODEL on PORT from two replicas of a local Ray cluster, until standard input closes.

The cluster reaches for nothing but loopback. Turning off usage reports is not enough for that.
"""

import os
import sys
import tempfile
from pathlib import Path

model, port = sys.argv[1:]
with tempfile.TemporaryDirectory() as home:
    os.environ.setdefault("NUMBA_CACHE_DIR", os.path.expanduser("~/.cache/tailrace"))  # outlives this home
    os.environ["HOME"] = home
    # Without this file Ray asks the clouds' metadata services where it runs, even with reports off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # On any system, this keeps Ray on loopback, and from finding its address by a route to a public one.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

    import ray
    from ray import serve

    from tailrace.server.cluster import DeploymentArguments, build

    ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=10**8,
    )
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    # Strings, as `serve run` passes them.
    serve.run(
        build(
            DeploymentArguments(
                model=model, served_model_name="tiny", speculation="off", kv_cache_memory_bytes="50000000"
            )
        )
    )
    print("ready", flush=True)
    sys.stdin.read()
    ray.shutdown()
