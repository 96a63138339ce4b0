import json
import math
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import yaml

from tests.programs import program
from tests.servers import running_server

DEPLOY = Path(__file__).parents[2] / "deploy"


def has_data(prometheus, query):
    query = query.replace("$model", ".*").replace("$__rate_interval", "1m")
    series = (
        prometheus.get("/api/v1/query", params={"query": query}).raise_for_status().json()["data"]["result"]
    )
    return any(math.isfinite(float(one["value"][1])) for one in series)


def test_every_query_of_the_dashboard_returns_data_from_a_real_prometheus(chat_model, free_port, tmp_path):
    dashboard = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
    empty = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(empty) > 12
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    address = f"127.0.0.1:{free_port}"
    command = [
        program("prometheus"),
        f"--config.file={tmp_path}/config",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address={address}",
    ]

    with running_server(chat_model, "--api-key=secret", "--speculation=off") as server:
        [job] = config["scrape_configs"]
        job |= {
            "scrape_interval": "200ms",
            "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
        }
        (tmp_path / "config").write_text(yaml.dump(config))
        with (
            subprocess.Popen(command) as process,
            httpx.Client(base_url=f"http://{address}") as client,
        ):
            try:
                deadline = time.monotonic() + 90
                while empty and time.monotonic() < deadline:
                    body, key = {"prompt": "word " * 100, "seed": 0}, {"Authorization": "Bearer secret"}
                    httpx.post(
                        f"{server.url}/v1/completions", json=body, headers=key, timeout=60
                    ).raise_for_status()
                    time.sleep(0.5)
                    with suppress(httpx.HTTPError):  # it is still starting
                        empty = [query for query in empty if not has_data(client, query)]
                assert not empty
                assert client.get("/api/v1/label/model_name/values").json()["data"] == [str(chat_model)]
            finally:
                process.terminate()
