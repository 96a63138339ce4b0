"""What protocols and features cost, how a long prompt stalls other streams, and cost per token by load."""

import argparse
import asyncio
import math
import statistics
import time
from collections import defaultdict
from dataclasses import replace

import psutil
import servers
import uvloop
from transformers import AutoConfig, AutoTokenizer

from tailrace import LLM
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.hub import download
from tailrace.server.bench.figures import Trace, summarize
from tailrace.server.bench.measure import measure
from tailrace.server.bench.prose import prose
from tailrace.server.bench.remote import JsonBody, RemoteTarget
from tailrace.server.bench.workloads import TEMPERATURE, TOP_K, WORKLOADS, Corpus, Workload

PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "about": {"type": "string"}}
# No answer of the workload's length completes this schema.
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": PERSON,
        "required": list(PERSON),
        "additionalProperties": False,
    },
}
VARIANTS = {  # a route, the field that takes the prompt, and further fields
    "completions": ("completions", "prompt", {}),
    "chat": ("chat/completions", "messages", {}),
    "responses": ("responses", "input", {}),
    "messages": ("messages", "messages", {}),
    "JSON Schema": ("completions", "prompt", {"structured_outputs": {"json": SCHEMA}}),
    "logprobs": ("completions", "prompt", {"logprobs": 5}),
    "penalties": (
        "completions",
        "prompt",
        {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2},
    ),
}
SECTIONS = ("protocols", "scoring", "stall", "clients")


class Bench:
    def __init__(self, model: str, shrink: int, rounds: int) -> None:
        self.folder = download(model)
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.corpus = Corpus(self.tokenizer(prose(), add_special_tokens=False, verbose=False).input_ids)
        self.shrink, self.rounds = shrink, range(rounds)
        self.crowd = self.sized(WORKLOADS["crowd"])

    def sized(self, workload: Workload) -> Workload:
        return replace(
            workload, **{name: math.ceil(size / self.shrink) for name, size in vars(workload).items()}
        )

    def conversations(self, workload: Workload) -> list[list[JsonBody]]:
        prompts = self.corpus.draw(workload).prompts
        return [[{"role": "user", "content": self.tokenizer.decode(prompt)}] for prompt in prompts]

    def rendered(self, messages: list[JsonBody]) -> str:
        """Plain prompts go through the chat template too, so that every variant is equal work."""
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    def protocols(self, target: RemoteTarget) -> dict[str, list[float]]:
        speeds = defaultdict(list)
        for workload in [self.crowd.warm_up(), *(self.crowd for _ in self.rounds)]:
            for name, (route, field, extra) in VARIANTS.items():
                if route == "responses":
                    extra = {"max_output_tokens": workload.output_tokens}
                prompts = [
                    self.rendered(turns) if field == "prompt" else turns
                    for turns in self.conversations(workload)
                ]
                bodies = [
                    target.body(workload.output_tokens, **{field: prompt}, **extra) for prompt in prompts
                ]
                traces = uvloop.run(target.stream_all(route, bodies, workload.clients, _ignore))
                if workload is self.crowd:
                    speeds[name].append(summarize(traces).tokens_per_second)
        return speeds

    def python_api(self) -> list[float]:
        speeds = []
        with LLM(self.folder, max_num_seqs=self.crowd.clients) as llm:
            servers.settle(psutil.Process())
            for workload in [self.crowd.warm_up(), *(self.crowd for _ in self.rounds)]:
                prompts = [self.rendered(turns) for turns in self.conversations(workload)]
                options = {"max_tokens": workload.output_tokens, "temperature": TEMPERATURE, "top_k": TOP_K}
                started = time.perf_counter()
                answers = llm.generate(prompts, ignore_eos=True, **options)
                speeds.append(sum(len(answer.tokens) for answer in answers) / (time.perf_counter() - started))
        return speeds[1:]

    def scoring(self, target: RemoteTarget) -> None:
        workload = self.sized(Workload(1, 5 * len(self.rounds), 512, 1))
        seconds = []
        for extra in ({}, {"echo": True, "logprobs": 1}):
            bodies = [target.body(1, prompt=prompt, **extra) for prompt in self.corpus.draw(workload).prompts]
            traces = uvloop.run(target.stream_all("completions", bodies, 1, _ignore))
            seconds.append(statistics.median(trace.arrivals[-1] - trace.sent for trace in traces))
        config = AutoConfig.from_pretrained(self.folder)
        head = config.vocab_size * config.hidden_size
        layers = Checkpoint(self.folder).parameter_count - head * (1 if config.tie_word_embeddings else 2)
        print(
            f"{workload.prompt_tokens} tokens: prefill {seconds[0]:.3f} s, scoring {seconds[1]:.3f} s "
            f"({seconds[1] / seconds[0] - 1:+.1%}); the output head's weights add {head / layers:.1%}"
        )

    async def stall(self, target: RemoteTarget) -> None:
        streams = self.corpus.draw(Workload(4, 4, 64, 512 // self.shrink))
        [long] = self.corpus.draw(self.sized(Workload(1, 1, 4096, 1))).prompts
        begun = asyncio.Event()

        async def intrude() -> list[Trace]:
            await begun.wait()
            return await target.stream_all("completions", [target.body(1, prompt=long)], 1, _ignore)

        bodies = [target.body(streams.output_tokens, prompt=prompt) for prompt in streams.prompts]
        streaming = target.stream_all("completions", bodies, streams.clients, lambda tokens: begun.set())
        traces, [intruder] = await asyncio.gather(streaming, intrude())
        assert max(trace.arrivals[-1] for trace in traces) > intruder.arrivals[0], (
            "the streams ended too early"
        )
        print(
            f"A prompt of {len(long)} tokens took {intruder.arrivals[0] - intruder.sent:.2f} s, and stalled "
            f"{streams.clients} streams by at most {summarize(traces).longest_stall_ms:.0f} ms"
        )

    def clients(self, server: servers.Server) -> None:
        for clients in (32, 256):
            before = sum(server.process.cpu_times()[:2])
            figures = measure(
                server.target, self.corpus, self.sized(Workload(clients, 256, 64, 64)), f"{clients} clients"
            )
            api = (sum(server.process.cpu_times()[:2]) - before) / figures.output_tokens
            print(
                f"{1000 / figures.tokens_per_second:.3f} ms per token; "
                f"the API process used {1000 * api:.3f} ms of CPU per token, warm-up included"
            )


def _ignore(tokens: int) -> None:
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rounds", type=int, default=3, help="the variants take turns; the median counts")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this, for a rehearsal")
    arguments = parser.parse_args()
    bench = Bench(arguments.model, arguments.shrink, arguments.rounds)
    with servers.tailrace(bench.folder) as server:
        servers.settle(server.process)
        if "scoring" in arguments.sections:
            bench.scoring(server.target)
        if "stall" in arguments.sections:
            uvloop.run(bench.stall(server.target))
        if "clients" in arguments.sections:
            bench.clients(server)
        if "protocols" not in arguments.sections:
            return
        speeds = bench.protocols(server.target)
    speeds["Python API"] = bench.python_api()
    baseline = statistics.median(speeds["completions"])
    for name, runs in speeds.items():
        speed = statistics.median(runs)
        print(
            f"{name:12} {speed:7.1f} tokens/s {speed / baseline - 1:+7.1%}   runs:",
            *(f"{run:.0f}" for run in runs),
        )


if __name__ == "__main__":
    main()
