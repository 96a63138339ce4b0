"""What the prompt cache on disk saves a long prompt after a restart, and what writing to it costs.

Run from the repository's root as `python -m benchmarks.prompt_cache MODEL restart|crowd`, on Linux. The
cache goes under TMPDIR, which should be on the disk to be measured.
"""

import argparse
import json
import os
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import harmonic_mean
from tempfile import TemporaryDirectory

import httpx
from transformers import AutoTokenizer

from benchmarks.servers import Server, settle, tailrace
from tailrace.server.bench.figures import summarize
from tailrace.server.bench.prose import prose
from tailrace.server.bench.workloads import WORKLOADS, Corpus, Workload


def complete(server: Server, prompt: list[int]) -> tuple[float, list[dict]]:
    """The seconds to the first token, and all tokens with their logprobs."""
    body = {"prompt": prompt, "max_tokens": 16, "seed": 1, "logprobs": 5, "stream": True}
    with httpx.Client(base_url=server.url, timeout=None) as client:
        started = time.perf_counter()
        with client.stream("POST", "/v1/completions", json=body) as reply:
            lines = (line for line in reply.raise_for_status().iter_lines() if line.startswith("data: {"))
            events = [(time.perf_counter(), json.loads(line[6:])["choices"][0]["logprobs"]) for line in lines]
    return events[0][0] - started, [top for _, found in events if found for top in found["top_logprobs"]]


def drop_from_memory(folder: str) -> None:
    os.sync()
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(model: str, corpus: Corpus, folder: str, rounds: int) -> None:
    [prompt] = corpus.draw(Workload(1, 1, 8000, 1)).prompts
    first = None
    for start in ["without a cache", "while writing", *["after kill -9", "after a restart"] * rounds]:
        drop_from_memory(folder)
        with tailrace(model, ["--prompt-cache-dir", folder] if first else []) as server:
            settle(server.process)
            seconds, logprobs = complete(server, prompt)
            first = first or (seconds, logprobs)
            print(
                f"{start:16} {seconds:6.3f} s, {first[0] / seconds:4.1f}x, same bits: {logprobs == first[1]}"
            )
            if start != "after kill -9":
                for process in (*server.process.children(), server.process):
                    process.kill()


def crowd(model: str, corpus: Corpus, folder: str, rounds: int) -> None:
    """Two servers take turns on the same prompts, which are new in each round."""
    with ExitStack() as stack:
        flags = {"off": [], "on": ["--prompt-cache-dir", folder]}
        servers = {name: stack.enter_context(tailrace(model, flags[name])) for name in flags}
        for server in servers.values():
            settle(server.process)
        rates: dict[str, list[float]] = {name: [] for name in servers}
        for turn in range(rounds):
            job = corpus.draw(WORKLOADS["crowd"])
            for name in sorted(servers, reverse=turn % 2 == 1):
                traces = servers[name].target.run(job, lambda count: None)
                rates[name].append(summarize(traces).tokens_per_second)
            written = sum(path.stat().st_size for path in Path(folder).glob("*/*"))
            print(f"off {rates['off'][-1]:.1f}, on {rates['on'][-1]:.1f} tokens/s; {written / 1e6:.0f} MB")
        print(f"Writing costs {1 - harmonic_mean(rates['on']) / harmonic_mean(rates['off']):.1%} in all.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("measure", choices=["restart", "crowd"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    corpus = Corpus(AutoTokenizer.from_pretrained(arguments.model).encode(prose(), verbose=False))
    with TemporaryDirectory() as folder:
        run = restart if arguments.measure == "restart" else crowd
        run(arguments.model, corpus, folder, arguments.rounds)
