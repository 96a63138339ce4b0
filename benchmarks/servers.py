"""Starts tailrace and its peers on loopback, each at its best settings, and stops them again."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from tailrace.server.bench.figures import Advance, Trace
from tailrace.server.bench.measure import Target
from tailrace.server.bench.remote import RemoteTarget
from tailrace.server.bench.workloads import BenchError, DrawnWorkload, Workload

HERE = Path(__file__).resolve().parent
CACHE = Path.home() / ".cache/tailrace"  # the peers' converted models, and every server's last log
SLOT_MARGIN = 32  # llama-server ends a reply that would fill its slot
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "VLLM_NO_USAGE_STATS": "1"}


@dataclass(frozen=True)
class Model:
    name: str
    path: Path  # a folder, or a GGUF file
    float32: bool  # stored so, and therefore computed so by every server

    @property
    def bfloat16(self) -> bool:
        """Whether the peers compute in it. Without the instructions for it, float32 is faster."""
        return not self.float32 and "avx512_bf16" in Path("/proc/cpuinfo").read_text()

    def converted(self, peer: str, weights: str) -> Path:
        return CACHE / peer / f"{self.name.replace('/', '--')}-{weights}"


@dataclass(frozen=True)
class Server:
    target: Target
    process: psutil.Popen
    ready_seconds: float
    url: str = ""

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in _family(self.process))

    def peak_bytes(self) -> int:
        """The sum of each process's peak resident memory, so libraries that they share count twice."""
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in _family(self.process)]
        lines = (line.split() for status in statuses for line in status.splitlines())
        return sum(1024 * int(line[1]) for line in lines if line[0] == "VmHWM:")


def settle(process: psutil.Process) -> None:
    """Gives whatever an engine still does in the background after start-up 20 s to end."""

    def cpu_seconds() -> float:
        return sum(sum(member.cpu_times()[:2]) for member in _family(process))

    for _ in range(40):
        before = cpu_seconds()
        time.sleep(0.5)
        if cpu_seconds() - before < 0.05:
            return


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


@contextmanager
def tailrace(model: str | Path, flags: Sequence[str] = ()) -> Iterator[Server]:
    with _http_server("tailrace", [sys.executable, "-m", "tailrace", "serve", model, *flags], {}) as server:
        yield server


@contextmanager
def vllm(environment: Path, model: Model, int8: bool, cache_gib: int) -> Iterator[Server]:
    folder = model.converted("vllm", "int8") if int8 else model.path
    if not folder.exists():
        subprocess.run([sys.executable, HERE / "peers/vllm_int8.py", model.path, folder], check=True)
    variables = {
        "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
        "LD_PRELOAD": f"libtcmalloc_minimal.so.4:{environment / 'lib/libiomp5.so'}",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_CPU_KVCACHE_SPACE": str(cache_gib),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [
        environment / "bin/vllm",
        "serve",
        folder,
        "--dtype",
        "bfloat16" if model.bfloat16 else "float32",
    ]
    with _http_server("vllm", [*command, "--disable-log-stats"], variables) as server:
        yield server


@contextmanager
def openvino(environment: Path, model: Model, int8: bool, cache_gib: int) -> Iterator[Server]:
    weights = "int8" if int8 else "fp32" if model.float32 else "fp16"
    folder = model.converted("openvino", weights)
    if not (folder / "openvino_detokenizer.xml").exists():  # the last file that an export writes
        export = [
            environment / "bin/optimum-cli",
            "export",
            "openvino",
            "--task",
            "text-generation-with-past",
        ]
        export += ["--weight-format", weights, "--model", model.path, folder]
        subprocess.run(export, env=os.environ | NO_TELEMETRY, cwd=environment, check=True)
    precision = "bf16" if model.bfloat16 else "f32"
    command = [
        environment / "bin/python",
        HERE / "peers/openvino_worker.py",
        folder,
        precision,
        str(cache_gib),
    ]
    started = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with _process("openvino", command, {"PYTHONPATH": str(HERE.parent)}, **pipes) as process:
        worker = _Worker(process)
        worker.read_line()
        yield Server(worker, process, time.perf_counter() - started)


@contextmanager
def llama_server(
    name: str, command: list[str], file: Path, workloads: Collection[Workload]
) -> Iterator[Server]:
    """llama.cpp's or a fork's, with a slot for each client. The command's own flags come last, and win."""
    slots = max(workload.clients for workload in workloads)
    context = slots * (max(workload.length for workload in workloads) + SLOT_MARGIN)
    flags = [
        "--model",
        file,
        "--parallel",
        slots,
        "--ctx-size",
        context,
        "--threads",
        len(os.sched_getaffinity(0)),
    ]
    with _http_server(name, [command[0], *map(str, flags), *command[1:]], {}) as server:
        yield server


class _Worker:
    """The other end of peers/openvino_worker.py."""

    def __init__(self, process: psutil.Popen) -> None:
        self._process = process

    def run(self, job: DrawnWorkload, advance: Advance) -> list[Trace]:
        print(json.dumps(asdict(job)), file=self._process.stdin, flush=True)
        traces = [Trace(**fields) for fields in json.loads(self.read_line())]
        advance(sum(trace.tokens for trace in traces))
        return traces

    def read_line(self) -> str:
        if line := self._process.stdout.readline():
            return line
        raise _exited("openvino")


@contextmanager
def _http_server(name: str, command: list[Any], variables: dict[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    started = time.perf_counter()
    with _process(name, [*command, "--host", "127.0.0.1", "--port", str(port)], variables) as process:
        while not _healthy(url):
            if process.poll() is not None:
                raise _exited(name)
            time.sleep(0.1)
        yield Server(RemoteTarget(url), process, time.perf_counter() - started, url)


def _healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


@contextmanager
def _process(
    name: str, command: list[Any], variables: dict[str, str], **pipes: Any
) -> Iterator[psutil.Popen]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.log").open("w") as log:
        streams = {"stdout": log, "stderr": log} | pipes
        process = psutil.Popen(command, env=os.environ | NO_TELEMETRY | variables, **streams)
    try:
        yield process
    finally:
        if process.poll() is None:
            family = _family(process)
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=15)[1]:
                survivor.kill()


def _exited(name: str) -> BenchError:
    return BenchError(f"{name} exited; its log is {CACHE / name}.log")
