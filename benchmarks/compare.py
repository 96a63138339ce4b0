"""Starts tailrace and each installed peer in turn, sends all the same prompts, and prints the ratios."""

import argparse
import json
import os
import re
import shlex
import statistics
from collections import defaultdict
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import servers
import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from tailrace.models.checkpoint import Checkpoint
from tailrace.models.formats.gguf.settings import as_folder
from tailrace.models.hub import download
from tailrace.server.bench.measure import measure
from tailrace.server.bench.prose import prose
from tailrace.server.bench.workloads import WORKLOADS, BenchError, Corpus, Workload

SERVERS = [f"{name}{bits}" for name in ("tailrace", "vllm", "openvino") for bits in ("", "-int8")]
Report = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--vllm", type=Path, metavar="VENV", help="the environment that holds vLLM")
    add("--openvino", type=Path, metavar="VENV", help="the environment that holds OpenVINO GenAI")
    add("--llama-server", type=parse_command, action="append", default=[], metavar="[NAME=]COMMAND",
        help="a build of llama.cpp or of a fork, with any flags; may be repeated")  # fmt: skip
    add("--gguf", help="the file that llama-server gets, if the model is not one")
    add("--servers", nargs="+", help=f"{', '.join(SERVERS)} or a NAME; default: all that are installed")
    add("--workloads", nargs="+", type=parse_workload, default=list(WORKLOADS.items()), metavar="WORKLOAD",
        help=f"{', '.join(WORKLOADS)}, or CLIENTS,REQUESTS,PROMPT,OUTPUT[,SHARED]")  # fmt: skip
    add("--tailrace-flags", type=shlex.split, default=[], help="as in --tailrace-flags='--speculation off'")
    add("--rounds", type=int, default=1, help="the servers take this many turns; the median counts")
    add("--peer-cache-gib", type=int, default=6, help="the size of each peer's KV cache")
    add("--output", type=Path, default=Path("compare.json"), help="saved after each measurement")
    add("--update", action="store_true", help="keep the figures in --output that are not measured again")
    arguments = parser.parse_args()
    named = dict(arguments.llama_server)
    if len(named) < len(arguments.llama_server):
        parser.error("give each --llama-server a NAME of its own")
    if unknown := set(arguments.servers or ()) - {*SERVERS, *named}:
        parser.error(f"there is no server {min(unknown)}")
    arguments.llama_server = named
    return arguments


def parse_command(text: str) -> tuple[str, list[str]]:
    match = re.fullmatch(r"([\w.-]+)=(.+)", text)
    name, command = match.groups() if match else ("llama.cpp", text)
    return name, [os.path.expanduser(word) for word in shlex.split(command)]


def parse_workload(text: str) -> tuple[str, Workload]:
    return text, WORKLOADS.get(text) or Workload(*map(int, text.split(",")))


def start(
    name: str, model: servers.Model, workloads: Collection[Workload], arguments: argparse.Namespace
) -> AbstractContextManager[servers.Server]:
    if name in arguments.llama_server:
        if not (file := download(arguments.gguf) if arguments.gguf else model.path).is_file():
            raise BenchError("Either the model or --gguf must be a GGUF file.")
        return servers.llama_server(name, arguments.llama_server[name], file, workloads)
    program, _, bits = name.partition("-")
    if program == "tailrace":
        return servers.tailrace(model.path, arguments.tailrace_flags + ["--quantization", bits] * bool(bits))
    if (environment := getattr(arguments, program)) is None:
        raise BenchError(f"--{program} must name its environment.")
    return getattr(servers, program)(environment.resolve(), model, bool(bits), arguments.peer_cache_gib)


def measure_ceilings(float32: bool) -> dict[str, float]:
    import ceilings

    matmul = ceilings.matmul_ceiling(torch.float32 if float32 else torch.bfloat16)
    return {"read GB/s": ceilings.read_bandwidth() / 1e9, "matmul GFLOP/s": matmul / 1e9}


def throughputs(report: Report, workload: str) -> dict[str, float]:
    runs = {name: server["workloads"].get(workload) for name, server in report["servers"].items()}
    return {name: run["tokens_per_second"] for name, run in runs.items() if run}


def ratio(report: Report, ours: str, workload: str) -> float | None:
    """Our speed over the fastest peer's. At 8 bits a peer may use either precision."""
    speeds = throughputs(report, workload)
    peers = [name for name in speeds if "tailrace" not in name and ("int8" in ours or "int8" not in name)]
    return speeds[ours] / max(speeds[name] for name in peers) if peers and ours in speeds else None


def tabulate(report: Report) -> Table:
    workloads = list(report["workloads"])
    ceilings = ", ".join(f"{value:.0f} {unit}" for unit, value in report.get("ceilings", {}).items())
    table = Table(
        "tokens/s", *workloads, "geomean", "ready, s", "peak, GB", title=report["model"], caption=ceilings
    )
    for name, server in report["servers"].items():
        speeds = [throughputs(report, workload).get(name) for workload in workloads]
        cells = [f"{speed:.1f}" if speed else "" for speed in speeds]
        table.add_row(name, *cells, "", f"{server['ready_seconds']:.1f}", f"{server['peak_bytes'] / 1e9:.2f}")
    table.add_section()
    for ours in SERVERS[:2]:
        ratios = [ratio(report, ours, workload) for workload in workloads]
        if known := [value for value in ratios if value]:
            cells = [
                f"{value:.2f}x" if value else "" for value in [*ratios, statistics.geometric_mean(known)]
            ]
            table.add_row(f"{ours} / fastest peer", *cells)
    return table


def main() -> None:
    arguments = parse_arguments()
    path = download(arguments.model)
    checkpoint = Checkpoint(path)
    model = servers.Model(arguments.model, path, checkpoint.dtype == torch.float32)
    with as_folder(path) as folder:
        tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(prose(), add_special_tokens=False, verbose=False).input_ids
    workloads = {name: size.within(checkpoint.spec.max_positions) for name, size in arguments.workloads}
    installed = [name for name in SERVERS if getattr(arguments, name.split("-")[0], True)]
    names = arguments.servers or [*(["tailrace"] if path.is_file() else installed), *arguments.llama_server]

    report: Report = {"model": model.name, "workloads": {}, "servers": {}}
    if arguments.update:
        report = json.loads(arguments.output.read_text())
        if report["model"] != model.name:
            raise SystemExit(f"{arguments.output} holds figures for {report['model']}.")
    report["workloads"] |= {name: asdict(workload) for name, workload in workloads.items()}

    def save() -> None:
        arguments.output.write_text(json.dumps(report, indent=1) + "\n")

    failures = []
    speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for name in names * arguments.rounds:
        corpus = Corpus(tokens)
        try:
            with start(name, model, workloads.values(), arguments) as server:
                servers.settle(server.process)
                for label, workload in workloads.items():
                    figures = asdict(measure(server.target, corpus, workload, f"{name} {label}"))
                    rounds = speeds[name, label]
                    rounds.append(figures["tokens_per_second"])
                    figures |= {"tokens_per_second": statistics.median(rounds), "rounds": rounds}
                    entry = report["servers"].setdefault(name, {"workloads": {}})
                    entry["workloads"][label] = figures | {"measured": datetime.now(UTC).isoformat()}
                    entry |= {"ready_seconds": server.ready_seconds, "peak_bytes": server.peak_bytes()}
                    save()
        except BenchError as error:
            failures.append(f"{name}: {error}")
    try:
        report["ceilings"] = measure_ceilings(model.float32)
        save()
    finally:
        Console(width=120).print(tabulate(report))
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
