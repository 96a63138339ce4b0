"""The step loop: schedule, draft, launch, and take in the results."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from time import perf_counter
from typing import NamedTuple

from tailrace.server.engine.processes.child import Assignment
from tailrace.server.engine.processes.ranks import Ranks
from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.runner import Flight, Runner, ScoreReader
from tailrace.server.engine.sampling.grammar import Grammar, GrammarCompiler
from tailrace.server.engine.speculation.controller import Source
from tailrace.server.engine.speculation.drafter import Drafter
from tailrace.server.engine.startup.startup import Startup
from tailrace.server.messages import (
    Delta,
    EngineConfig,
    EngineError,
    Logprobs,
    Progress,
    Request,
    Stats,
    Update,
)
from tailrace.server.scheduler.scheduler import Scheduler

GRAMMAR_WAIT_SECONDS = 0.01  # how long new requests may wait while there are only grammars to wait for


class Step(NamedTuple):
    flight: Flight
    started: float
    work: float  # without drafts
    decodes: bool  # every chunk is the next token of a reply
    source: Source | None


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        progress: Callable[[Progress], object] | None = None,
        pipelined: bool | None = None,
        ranks: Ranks | None = None,
    ):
        """`pipelined` means staged inputs, padded recordings and two steps in flight, as on a GPU."""
        if ranks is None and config.tensor_parallel_size > 1:
            raise EngineError("Tensor parallelism needs the engine in a process of its own.")
        ranks = ranks or Ranks(Assignment(config), [])
        startup = Startup(config, ranks, progress, pipelined)
        self.ready, self.pipelined, self.costs = startup.ready(), startup.pipelined, startup.costs
        self.scheduler = Scheduler[RequestState](
            startup.layout, self.costs, config.enable_prefix_caching, startup.checkpoint.spec.rotary_switch
        )
        shared_group = next((index for index, group in enumerate(startup.groups) if not group.slides), 0)
        self.runner = Runner(startup.model, startup.sampler, shared_group, ranks)
        self.drafter = Drafter(startup, self.scheduler, self.runner)
        self.grammars = GrammarCompiler(config.tokenizer or config.model, self.ready.vocab_size)
        self.states: dict[int, RequestState] = {}
        self.compiling: dict[RequestState, Future[Grammar]] = {}
        self.steps: deque[Step] = deque()  # in flight
        self.deltas: list[Delta] = []
        self.last_finish = 0.0
        self.drafted = self.accepted = 0

    @property
    def busy(self) -> bool:
        return bool(self.states or self.steps)

    def add(self, request: Request) -> None:
        state = self.states[request.id] = RequestState(request, self.ready.vocab_size)
        if request.grammar is None:
            self.scheduler.add(state)
        else:
            self.compiling[state] = self.grammars.submit(request, request.grammar)

    def abort(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            if state := self.states.get(request_id):
                self._close(state)

    def step(self) -> Update:
        self.drafter.adopt_copy()
        if self.compiling:
            self._start_compiled()
        step = self._launch()
        kept = 1 if step and self.pipelined and self._may_run_ahead(step) else 0
        while len(self.steps) > kept:
            self._finish(self.steps.popleft())
        deltas, self.deltas = self.deltas, []
        running, usage, totals = (
            len(self.scheduler.running),
            self.scheduler.cache.usage,
            self.scheduler.totals,
        )
        stats = Stats(running, len(self.states) - running, usage, *totals, self.drafted, self.accepted)
        return Update(deltas, stats)

    def _start_compiled(self) -> None:
        if len(self.compiling) == len(self.states):
            wait(self.compiling.values(), GRAMMAR_WAIT_SECONDS, FIRST_COMPLETED)
        for state, future in [entry for entry in self.compiling.items() if entry[1].done()]:
            del self.compiling[state]
            if error := future.exception():
                self.deltas.append(Delta(state.request.id, (), "error", error=f"The grammar failed: {error}"))
                self._close(state)
            else:
                state.grammar = future.result()
                self.scheduler.add(state)

    def _launch(self) -> Step | None:
        started = perf_counter()
        if not (chunks := self.scheduler.schedule()):
            return None
        work = self.costs.work(chunks)
        decodes = all(chunk.decodes for chunk in chunks)
        source = self.drafter.draft(chunks, work) if decodes and not self.steps else None
        self.steps.append(Step(self.runner.launch(chunks), started, work, decodes, source))
        return self.steps[-1]

    def _may_run_ahead(self, step: Step) -> bool:
        """Whether the next step can be launched before the host has seen this one's tokens."""
        if step.source or any(state.reads_output for state in self.scheduler.running):
            return False
        return not (step.decodes and self.drafter.plan(list(self.scheduler.running), step.work))

    def _finish(self, step: Step) -> None:
        flight = step.flight
        flight.wait()
        for state, scores in flight.prompt_scores:
            rows = range(len(scores.chosen))
            state.prompt_logprobs += ScoreReader(scores).read(rows, state.request.logprobs or 0)
        outcomes = self._take_tokens(flight)

        now = perf_counter()
        seconds, self.last_finish = now - max(step.started, self.last_finish), now
        if step.source:
            self.drafter.controller.observe(step.source, step.work, seconds, outcomes)
            self.drafted += sum(drafted for drafted, _ in outcomes)
            self.accepted += sum(accepted for _, accepted in outcomes)
        else:
            self.drafter.controller.observe_plain(step.work, seconds)
            self.costs.observe(step.work, seconds)

    def _take_tokens(self, flight: Flight) -> list[tuple[int, int]]:
        """Returns how many drafts each reply had, and how many of them were accepted."""
        sampled = [] if flight.tokens is None else flight.tokens.tolist()
        scores = flight.scores and ScoreReader(flight.scores)
        outcomes, end = [], 0
        for chunk in flight.chunks:
            state, request = chunk.sequence, chunk.sequence.request
            start, end = end, end + chunk.samples + len(chunk.drafts)
            if state.closed:
                continue
            if chunk.samples:
                tokens, finish = state.accept(sampled[start:end], chunk.drafts)
                logprobs: tuple[Logprobs, ...] = ()
                if scores and request.logprobs is not None:
                    logprobs = scores.read(range(start, start + len(tokens)), request.logprobs)
                self.deltas.append(state.delta(tokens, finish, logprobs))
                if tokens:
                    self.scheduler.commit(state, tokens)
                outcomes.append((len(chunk.drafts), max(len(tokens) - 1, 0)))
                if finish:
                    self._close(state)
            elif chunk.end == state.max_length:  # it wanted no tokens
                self.deltas.append(state.delta([], "length"))
                self._close(state)
        return outcomes

    def _close(self, state: RequestState) -> None:
        state.closed = True
        del self.states[state.request.id]
        self.scheduler.remove(state)
        if future := self.compiling.pop(state, None):
            future.cancel()
