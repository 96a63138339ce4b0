"""Adds drafts to a step's chunks, as the controller advises."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

from tailrace.models.loader import load_draft
from tailrace.models.model import Model
from tailrace.server.engine.executor import Executor
from tailrace.server.engine.recordings import SHORT_QUERY
from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.runner import Runner
from tailrace.server.engine.speculation.controller import Plan, Source, Speculation
from tailrace.server.engine.startup.budget import speculates
from tailrace.server.engine.startup.loading import LoadedModel
from tailrace.server.scheduler.scheduler import Scheduler
from tailrace.server.scheduler.sequence import Chunk


class Drafter:
    def __init__(
        self, loaded: LoadedModel, scheduler: Scheduler[RequestState], runner: Runner, builds_model: bool
    ):
        """The draft model is the model at int8. It is built in the background, once the engine is ready."""
        self.scheduler, self.runner, self.eager = scheduler, runner, loaded.config.enforce_eager
        depth = SHORT_QUERY - 1 if speculates(loaded.config, loaded.model) else 0
        self.controller = Speculation(scheduler.costs, depth, runner.executor.logit_rows)
        self.executor: Executor | None = None  # of the draft model
        self.building: Future[Model] | None = None
        if builds_model:
            self.building = ThreadPoolExecutor(1).submit(load_draft, loaded.checkpoint, loaded.model)

    def plan(self, streams: list[RequestState], work: float) -> Plan | None:
        return self.controller.plan(streams, work, has_model=self.executor is not None)

    def draft(self, chunks: list[Chunk[RequestState]], work: float) -> Source | None:
        """For a step that only decodes, with no other in flight. Returns the source, if it gave any."""
        if not (plan := self.plan([chunk.sequence for chunk in chunks], work)):
            return None
        depths = []
        for chunk in chunks:
            found = plan.drafts.get(chunk.sequence, [])
            wanted = plan.depth if plan.source == "model" else len(found)
            depth = self.scheduler.widen(chunk, wanted if chunk.sequence.takes_drafts else 0)
            chunk.drafts = found[:depth]
            depths.append((chunk, depth))
        if not (passes := max(depth for _, depth in depths)):
            return None
        if self.executor and plan.source == "model":
            started = perf_counter()
            self.runner.draft(self.executor, depths)
            self.controller.observe_model(work, (perf_counter() - started) / passes)
        return plan.source

    def adopt_model(self) -> None:
        """Records the draft model once it is built. Only the step loop's thread may record."""
        if self.building and self.building.done():
            building, self.building = self.building, None
            if error := building.exception():
                logging.getLogger(__name__).warning("Going on without a draft model: %s", error)
            else:
                main = self.runner.executor
                self.executor = Executor(building.result(), main.caches, main.layout, main.inputs.staged)
                if not self.eager:
                    self.executor.decoder.record(longest_query=1)
