"""The step loop: schedule, draft, launch, and take in the results."""

from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from time import perf_counter
from typing import Any

from tailrace.kernels.interface import PAGE_SIZE
from tailrace.server.engine.processes.ranks import Ranks
from tailrace.server.engine.prompt_cache.identity import model_identity
from tailrace.server.engine.prompt_cache.store import PageStore, open_folder
from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.runner import Runner, ScoreReader, Step
from tailrace.server.engine.sampling.compiler import GrammarCompiler
from tailrace.server.engine.sampling.grammar import WAIT_SECONDS, Verdict, wait_for_masks
from tailrace.server.engine.speculation.drafter import Drafter
from tailrace.server.engine.startup import budget
from tailrace.server.engine.startup.loading import LoadedModel
from tailrace.server.engine.startup.warm_up import start_executor
from tailrace.server.messages import (
    Delta,
    Logprobs,
    Ready,
    Request,
    Stats,
    Update,
)
from tailrace.server.scheduler.disk import DiskTier
from tailrace.server.scheduler.scheduler import Scheduler


class Engine:
    def __init__(self, loaded: LoadedModel, ranks: Ranks | None = None, pipelined: bool | None = None):
        """`pipelined` means staged inputs, padded recordings and two steps in flight, as on a GPU."""
        config, model, spec, ranks = loaded.config, loaded.model, loaded.model.spec, ranks or Ranks()
        self.pipelined = model.kernels.device.type == "cuda" if pipelined is None else pipelined
        # An encoder's prompt has no prefix to resume from.
        folder = open_folder(config) if config.prompt_cache_dir and not spec.encoder else None
        identity = model_identity(loaded) if folder else b""  # at once, while the files are those loaded
        draft_bytes = budget.draft_bytes(config, model)
        executor, self.costs = start_executor(loaded, ranks, self.pipelined, draft_bytes)
        layout = executor.layout
        self.ready = Ready(
            layout.max_model_len,
            spec.vocab_size,
            PAGE_SIZE,
            max(layout.pages),
            loaded.description,
            decoder_prompt=spec.decoder_prompt,
        )
        self.scheduler = Scheduler[RequestState](
            layout, self.costs, config.enable_prefix_caching, spec.rotary_switch
        )
        if folder:
            cache = self.scheduler.cache
            store = PageStore(folder, identity, executor, cache.pools)
            self.scheduler.disk = DiskTier(cache, self.costs, store)
        self.runner = Runner(executor, ranks)
        self.drafter = Drafter(loaded, self.scheduler, self.runner, builds_model=draft_bytes > 0)
        self.grammars = GrammarCompiler(config.tokenizer or config.model, self.ready.vocab_size)
        self.states: dict[int, RequestState] = {}
        self.unchecked: dict[RequestState, tuple[Delta, Future[Verdict]]] = {}  # with their grammars
        self.steps: list[Step] = []  # in flight
        self.deltas: list[Delta] = []
        self.last_finish = 0.0
        self.drafted = self.accepted = 0

    @property
    def busy(self) -> bool:
        return bool(self.states or self.steps or self._reads)

    @property
    def _reads(self) -> list[Future[Any]]:
        return list(self.scheduler.disk.reads) if self.scheduler.disk else []

    def flush(self) -> None:
        """Waits a little for the pages that are on their way to disk. Any thread may call it."""
        if self.scheduler.disk:
            self.scheduler.disk.store.flush()

    def add(self, request: Request) -> None:
        if request.adapter:  # its pages are its own
            digest = self.runner.executor.model.adapter_digests[request.adapter - 1]
            request = replace(request, cache_salt=digest + request.cache_salt)
        state = self.states[request.id] = RequestState(request, self.ready.vocab_size)
        if request.grammar is None:
            self.scheduler.add(state)
        else:
            self.grammars.add(state, request.grammar)

    def abort(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            if state := self.states.get(request_id):
                self._close(state)

    def step(self) -> Update:
        self.drafter.adopt_model()
        self._start_compiled()
        self._report_checked()
        if step := self._plan():
            self._run(step)
        elif self.steps:
            self._finish(self.steps.pop())
        elif not self.deltas:
            jobs = [job for _, job in self.unchecked.values()]
            wait(jobs + self.grammars.jobs + self._reads, WAIT_SECONDS, FIRST_COMPLETED)
        deltas, self.deltas = self.deltas, []
        running, usage, totals = (
            len(self.scheduler.running),
            self.scheduler.cache.usage,
            self.scheduler.totals,
        )
        stats = Stats(running, len(self.states) - running, usage, *totals, self.drafted, self.accepted)
        return Update(deltas, stats)

    def _start_compiled(self) -> None:
        for state, error in self.grammars.take_compiled():
            if error:
                self._report(state, grammar_failure(state.delta([], None), error))
            else:
                self.scheduler.add(state)

    def _plan(self) -> Step | None:
        started = perf_counter()
        paused = {state for state in self.scheduler.running if state.pending and state.was_late}
        if not (chunks := self.scheduler.schedule(paused | self.unchecked.keys())):
            return None
        step = Step(chunks, started, self.costs.work(chunks))
        if not self.steps and step.decodes:
            step.source = self.drafter.draft(chunks, step.work)
        return step

    def _run(self, step: Step) -> None:
        """While the device works on this step, the host takes in the last, whose tokens sampling needs."""
        logits = self.runner.launch(step)
        runs_ahead = self.pipelined and not self._may_draft(step)
        if self.steps:
            self._finish(self.steps.pop())
        self.runner.sample(step, logits)
        for chunk in step.chunks:
            if (grammar := chunk.sequence.grammar) and grammar.missed:
                grammar.note_late()
                self.scheduler.retract(chunk)
        if runs_ahead:
            self.steps.append(step)
        else:
            self._finish(step)

    def _may_draft(self, step: Step) -> bool:
        """Drafts follow tokens that the host has seen, so the next step cannot be launched early."""
        return bool(
            step.source or (step.decodes and self.drafter.plan(list(self.scheduler.running), step.work))
        )

    def _finish(self, step: Step) -> None:
        step.wait()
        for state, scores in step.prompt_scores:
            rows = range(len(scores.chosen))
            state.prompt_logprobs += ScoreReader(scores).read(rows, state.request.logprobs or 0)
        outcomes = self._take_tokens(step)
        if self.scheduler.disk:
            self.scheduler.disk.save(chunk.sequence for chunk in step.chunks)

        now = perf_counter()
        seconds, self.last_finish = now - max(step.started, self.last_finish), now
        if step.source:
            self.drafter.controller.observe(step.source, step.work, seconds, outcomes)
            self.drafted += sum(drafted for drafted, _ in outcomes)
            self.accepted += sum(accepted for _, accepted in outcomes)
        else:
            self.drafter.controller.observe_plain(step.work, seconds)
            self.costs.observe(step.work, seconds)
        self._await_grammars()

    def _take_tokens(self, step: Step) -> list[tuple[int, int]]:
        """Returns how many drafts each reply had, and how many of them were accepted."""
        sampled = [] if step.tokens is None else step.tokens.tolist()
        scores = step.scores and ScoreReader(step.scores)
        outcomes, end = [], 0
        for chunk in step.chunks:
            state, request = chunk.sequence, chunk.sequence.request
            start, end = end, end + chunk.samples + len(chunk.drafts)
            if state.closed or chunk.retracted:
                outcomes += [(len(chunk.drafts), 0)] * chunk.samples
                continue
            if chunk.samples:
                tokens, finish = state.accept(sampled[start:end], chunk.drafts)
                logprobs: tuple[Logprobs, ...] = ()
                if scores and request.logprobs is not None:
                    logprobs = scores.read(range(start, start + len(tokens)), request.logprobs)
                self.scheduler.commit(state, tokens)
                outcomes.append((len(chunk.drafts), len(tokens) - 1))
                delta = state.delta(tokens, finish, logprobs)
                if state.grammar:
                    text = tokens[:-1] if finish == "stop" else tokens
                    self.unchecked[state] = delta, state.grammar.advance(text, goes_on=not finish)
                else:
                    self._report(state, delta)
            elif chunk.end == state.max_length:  # it wanted no tokens
                self._report(state, state.delta([], "length"))
        return outcomes

    def _await_grammars(self) -> None:
        punctual = {
            job: state.grammar
            for state, (_, job) in self.unchecked.items()
            if state.grammar and not state.was_late
        }
        wait_for_masks(punctual)
        for job, grammar in punctual.items():
            if not job.done():
                grammar.note_late()
        self._report_checked()

    def _report_checked(self) -> None:
        """Only its grammar knows whether a delta ends the reply."""
        for state, (delta, job) in list(self.unchecked.items()):
            if state.grammar and job.done():
                del self.unchecked[state]
                taken, complete, error, mask = job.result()
                state.grammar.resume(mask)
                if complete or error:
                    delta = delta._replace(
                        tokens=delta.tokens[:taken], logprobs=delta.logprobs[:taken], finish="stop"
                    )
                self._report(state, grammar_failure(delta, error) if error else delta)

    def _report(self, state: RequestState, delta: Delta) -> None:
        self.deltas.append(delta)
        if delta.finish:
            self._close(state)

    def _close(self, state: RequestState) -> None:
        state.closed = True
        del self.states[state.request.id]
        self.scheduler.remove(state)
        if self.scheduler.disk:
            self.scheduler.disk.save([state], ending=True)
        if state in self.unchecked:
            self.unchecked.pop(state)[1].cancel()
        if state.request.grammar is not None:
            self.grammars.remove(state, state.request.grammar)
            state.grammar = None


def grammar_failure(delta: Delta, error: str) -> Delta:
    return delta._replace(finish="error", error=f"The grammar failed: {error}")
