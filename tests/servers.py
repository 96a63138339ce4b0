"""Runs the real `tailrace serve` on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

START_SECONDS = 600  # the first start compiles kernels


@dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    url: str = ""

    @property
    def log(self):
        return self.log_file.read_text()

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while not (match := re.search(r"Serving .* at (https?://\S+)", self.log)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.05)
        self.url = match[1]


@contextmanager
def running_server(*arguments, env=None, wait=True):
    with tempfile.NamedTemporaryFile() as log:
        command = [
            sys.executable,
            "-m",
            "tailrace",
            "serve",
            "--port=0",
            "--shutdown-timeout=0",
            *arguments,
        ]
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | (env or {})
        )
        try:
            server = Server(process, Path(log.name))
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
