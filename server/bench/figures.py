"""From the arrival times of tokens to the figures that a benchmark reports."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

Advance = Callable[[int], object]  # told of output tokens as they arrive, for a progress bar


@dataclass
class Trace:
    """One request as its client saw it. An arrival may bring several tokens."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float  # output tokens over wall time, prompt processing included
    seconds: float
    output_tokens: int
    first_token_ms: dict[str, float]  # by percentile, over requests
    per_token_ms: dict[str, float]  # each request's mean time for a token after the first
    longest_stall_ms: float  # the longest that any stream waited once it had begun


def summarize(traces: list[Trace]) -> Figures:
    seconds = max(trace.arrivals[-1] for trace in traces) - min(trace.sent for trace in traces)
    tokens = sum(trace.tokens for trace in traces)
    gaps = (later - earlier for trace in traces for earlier, later in pairwise(trace.arrivals))
    return Figures(
        tokens_per_second=tokens / seconds,
        seconds=seconds,
        output_tokens=tokens,
        first_token_ms=_percentiles([trace.arrivals[0] - trace.sent for trace in traces]),
        per_token_ms=_percentiles(
            [(trace.arrivals[-1] - trace.arrivals[0]) / max(trace.tokens - 1, 1) for trace in traces]
        ),
        longest_stall_ms=1000 * max(gaps, default=0.0),
    )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 90, 99)}
