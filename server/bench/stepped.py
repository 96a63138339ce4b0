"""Closed-loop clients for an engine that is stepped in this process."""

import itertools
import time
from abc import ABC, abstractmethod
from collections import deque

from tailrace.server.bench.figures import Advance, Trace
from tailrace.server.bench.workloads import TEMPERATURE, TOP_K, BenchError, DrawnWorkload
from tailrace.server.messages import EngineConfig, Request, Sampling


class SteppedTarget(ABC):
    def __init__(self) -> None:
        self._ids = itertools.count()

    @abstractmethod
    def add(self, id: int, prompt: list[int], output_tokens: int) -> None: ...

    @abstractmethod
    def step(self) -> dict[int, int]:
        """Runs one step, and tells how many tokens it gave to which requests."""

    def run(self, job: DrawnWorkload, advance: Advance) -> list[Trace]:
        waiting = deque(job.prompts)
        running: dict[int, Trace] = {}
        finished = []
        while waiting or running:
            while waiting and len(running) < job.clients:
                running[id := next(self._ids)] = Trace()
                self.add(id, waiting.popleft(), job.output_tokens)
            for id, count in self.step().items():
                trace = running[id]
                trace.arrivals.append(time.perf_counter())
                trace.tokens += count
                advance(count)
                if trace.tokens >= job.output_tokens:
                    finished.append(running.pop(id))
        return finished


class EngineTarget(SteppedTarget):
    """tailrace's engine alone, without HTTP or text."""

    def __init__(self, config: EngineConfig) -> None:
        from tailrace.server.engine.core import Engine  # peers import this module without our dependencies
        from tailrace.server.engine.startup.loading import load

        super().__init__()
        self._engine = Engine(load(config))
        self.context = self._engine.ready.max_model_len

    def add(self, id: int, prompt: list[int], output_tokens: int) -> None:
        self._engine.add(Request(id, tuple(prompt), output_tokens, Sampling(TEMPERATURE, TOP_K, seed=id)))

    def step(self) -> dict[int, int]:
        deltas = self._engine.step().deltas
        for delta in deltas:
            if delta.error:
                raise BenchError(f"A request failed: {delta.error}")
        return {delta.id: len(delta.tokens) for delta in deltas if delta.tokens}
