"""Prometheus metrics under vLLM's names, which dashboards and routers already read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tailrace.server.messages import Delta, Ready, Stats

if TYPE_CHECKING:
    from tailrace.server.service.registry import ServedModel

SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]
TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
READ_ON_SCRAPE = (
    (CounterMetricFamily, "prompt_tokens", "prompted", "Prompt tokens processed or found in the cache."),
    (CounterMetricFamily, "generation_tokens", "generated", "Tokens generated."),
    (GaugeMetricFamily, "num_requests_running", "running", "Sequences in the batch."),
    (GaugeMetricFamily, "num_requests_waiting", "waiting", "Sequences in the queue."),
    (GaugeMetricFamily, "kv_cache_usage_perc", "cache_usage", "Share of the cache in use, from 0 to 1."),
    (CounterMetricFamily, "num_preemptions", "preemptions", "Sequences put back into the queue."),
    (CounterMetricFamily, "prefix_cache_queries", "prefix_queries", "Tokens looked up in the prefix cache."),
    (CounterMetricFamily, "prefix_cache_hits", "prefix_hits", "Tokens found in the prefix cache."),
    (CounterMetricFamily, "spec_decode_num_draft_tokens", "drafted", "Tokens drafted."),
    (CounterMetricFamily, "spec_decode_num_accepted_tokens", "accepted", "Drafted tokens that were right."),
)


@dataclass(slots=True)
class Timing:
    """When one sequence arrived, and when it got its first and its latest tokens."""

    arrived: float
    first: float = 0.0
    latest: float = 0.0


class Metrics:
    def __init__(self, model: str):
        self.registry = CollectorRegistry()
        self.stats = Stats()
        self.ready: Ready | None = None
        self.prompt_tokens = self.output_tokens = 0
        self.model = model

        def metric(kind: Any, name: str, text: str, **more: Any) -> Any:
            return kind(f"vllm:{name}", text, ["model_name"], registry=self.registry, **more).labels(model)

        def seconds(name: str, text: str) -> Histogram:
            return metric(Histogram, f"{name}_seconds", text, buckets=SECONDS)

        self._finished = Counter(
            "vllm:request_success",
            "Sequences finished.",
            ["model_name", "finished_reason"],
            registry=self.registry,
        )
        self._first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self._between = seconds("inter_token_latency", "Between the steps that bring a sequence tokens.")
        self._whole = seconds("e2e_request_latency", "From arrival to the last token.")
        self._queue = seconds("request_queue_time", "In the queue.")
        self._prefill = seconds("request_prefill_time", "From leaving the queue to the first token.")
        self._decode = seconds("request_decode_time", "From the first token to the last.")
        self._prompt_length = metric(Histogram, "request_prompt_tokens", "Prompt lengths.", buckets=TOKENS)
        self._output_length = metric(
            Histogram, "request_generation_tokens", "Output lengths.", buckets=TOKENS
        )
        self.registry.register(self)

    def advance(self, timing: Timing, now: float, prompt_tokens: int, delta: Delta) -> None:
        self.output_tokens += len(delta.tokens)
        if timing.first:
            self._between.observe(now - timing.latest)
        else:
            timing.first = now
            self.prompt_tokens += prompt_tokens
            self._first_token.observe(now - timing.arrived)
            self._queue.observe(delta.queue_seconds)
            self._prefill.observe(max(now - timing.arrived - delta.queue_seconds, 0))
        timing.latest = now

    def finish(self, timing: Timing, reason: str, prompt_tokens: int, output_tokens: int) -> None:
        self._finished.labels(self.model, "length" if reason == "length" else "stop").inc()
        self._whole.observe(timing.latest - timing.arrived)
        self._decode.observe(timing.latest - timing.first)
        self._prompt_length.observe(prompt_tokens)
        self._output_length.observe(output_tokens)

    def pooled(self, seconds: float, tokens: int, queue_seconds: float) -> None:
        """A request to embed or classify counts once, however many texts it has."""
        self.prompt_tokens += tokens
        self._finished.labels(self.model, "stop").inc()
        self._whole.observe(seconds)
        self._queue.observe(queue_seconds)
        self._prompt_length.observe(tokens)

    def collect(self) -> Iterator[Metric]:
        """These figures are read when scraped, so they cost next to nothing per step."""
        values = self.stats._asdict() | {"prompted": self.prompt_tokens, "generated": self.output_tokens}
        for kind, name, field, text in READ_ON_SCRAPE:
            family = kind(f"vllm:{name}", text, labels=["model_name"])
            family.add_metric([self.model], values[field])
            yield family
        if self.ready:
            labels = ["model_name", "block_size", "num_gpu_blocks"]
            info = GaugeMetricFamily("vllm:cache_config_info", "The cache's pages.", labels=labels)
            info.add_metric([self.model, str(self.ready.page_size), str(self.ready.cache_pages)], 1)
            yield info


class ModelsCollector:
    """Every model's metrics as one set of families, and each model's state."""

    def __init__(self, models: Sequence["ServedModel"]):
        self._models = models

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        state = GaugeMetricFamily("tailrace:model_state", "1 for its state.", labels=["model_name", "state"])
        memory = GaugeMetricFamily("tailrace:model_memory_bytes", "Of the budget.", labels=["model_name"])
        for model in self._models:
            state.add_metric([model.names[0], model.state], 1)
            memory.add_metric([model.names[0]], model.memory_bytes * (model.state in ("loading", "ready")))
            for family in model.metrics.registry.collect():
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        yield from (*families.values(), state, memory)
