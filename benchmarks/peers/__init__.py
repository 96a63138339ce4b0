"""Programs that run in a peer's own environment."""

import argparse
import json
import os
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from benchmarks.servers import CACHE, NO_TELEMETRY


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("peers", type=Path, help="the environment that the peers are installed in")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def run_peer(environment: Path, worker: str, arguments: list[Any], job: object) -> Any:
    """The worker reads the job from its input, and writes its result to the file that it is given last."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile() as result, (CACHE / f"{worker}.log").open("w") as log:
        command = [environment / "bin/python", Path(__file__).with_name(worker), *arguments, result.name]
        variables = os.environ | NO_TELEMETRY
        subprocess.run(
            command, input=json.dumps(job), stdout=log, stderr=log, env=variables, text=True, check=True
        )
        return json.load(result)
