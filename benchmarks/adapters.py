"""What LoRA adapters cost: one workload on an engine without any, and spread evenly over several.

The two engines take turns, and the best run of each counts.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrace.models.hub import download
from tailrace.server.bench.prose import prose
from tailrace.server.bench.stepped import EngineTarget
from tailrace.server.bench.workloads import TEMPERATURE, TOP_K, WORKLOADS, Corpus, DrawnWorkload
from tailrace.server.messages import EngineConfig, Request, Sampling

sys.path.append(str(Path(__file__).parents[1]))

from tests.adapters import make_adapter


class AdaptedTarget(EngineTarget):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._count = len(config.adapters)

    def add(self, id: int, prompt: list[int], output_tokens: int) -> None:
        sampling = Sampling(TEMPERATURE, TOP_K, seed=id)
        self._engine.add(Request(id, tuple(prompt), output_tokens, sampling, adapter=1 + id % self._count))


def tokens_per_second(target: EngineTarget, job: DrawnWorkload) -> float:
    started = time.perf_counter()
    return sum(trace.tokens for trace in target.run(job, lambda count: None)) / (
        time.perf_counter() - started
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["crowd"])
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    folder = download(arguments.model)
    config = EngineConfig(
        str(folder), quantization=arguments.quantization, speculation="off", kv_cache_memory_bytes=1 << 29
    )
    with TemporaryDirectory() as place:
        base = AutoModelForCausalLM.from_pretrained(folder)
        adapters = tuple((str(index), f"{place}/{index}") for index in range(arguments.adapters))
        for seed, (_, path) in enumerate(adapters):
            make_adapter(base, path, seed, strength=0.01, r=arguments.rank, target_modules="all-linear")
        targets = EngineTarget(config), AdaptedTarget(replace(config, adapters=adapters))
    corpus = Corpus(AutoTokenizer.from_pretrained(folder).encode(prose()))
    for name in arguments.workloads:
        jobs = [
            corpus.draw(WORKLOADS[name].warm_up()),
            *(corpus.draw(WORKLOADS[name]) for _ in range(arguments.runs)),
        ]
        _, *runs = ([tokens_per_second(target, job) for target in targets] for job in jobs)
        without, adapted = map(max, zip(*runs, strict=True))
        print(f"{name}: {without:.0f} tokens/s without, {adapted:.0f} with: {adapted / without - 1:+.1%}")


if __name__ == "__main__":
    main()
