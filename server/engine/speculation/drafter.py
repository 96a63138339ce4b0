"""Adds drafts to a step's chunks, as the controller advises."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

from tailrace.models.decoder import Decoder
from tailrace.server.engine.model import SHORT_QUERY
from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.runner import Runner
from tailrace.server.engine.speculation.controller import Plan, Source, Speculation
from tailrace.server.engine.startup.startup import Startup
from tailrace.server.scheduler.scheduler import Scheduler
from tailrace.server.scheduler.sequence import Chunk


class Drafter:
    def __init__(self, startup: Startup, scheduler: Scheduler[RequestState], runner: Runner):
        self.startup, self.scheduler, self.runner = startup, scheduler, runner
        depth = SHORT_QUERY - 1 if startup.speculates else 0
        self.controller = Speculation(startup.costs, depth, startup.model.logit_rows)
        self.copy = startup.copy
        self.building: Future[Decoder] | None = None
        if startup.copy_bytes and not self.copy:
            self.building = ThreadPoolExecutor(1).submit(startup.load_copy)

    def plan(self, streams: list[RequestState], work: float) -> Plan | None:
        return self.controller.plan(streams, work, has_copy=self.copy is not None)

    def draft(self, chunks: list[Chunk[RequestState]], work: float) -> Source | None:
        """For a step that only decodes, with no other in flight. Returns the source, if it gave any."""
        if not (plan := self.plan([chunk.sequence for chunk in chunks], work)):
            return None
        depths = []
        for chunk in chunks:
            found = plan.drafts.get(chunk.sequence, [])
            wanted = plan.depth if plan.source == "copy" else len(found)
            depth = self.scheduler.widen(chunk, wanted if chunk.sequence.takes_drafts else 0)
            chunk.drafts = found[:depth]
            depths.append((chunk, depth))
        if not (passes := max(depth for _, depth in depths)):
            return None
        if self.copy and plan.source == "copy":
            started = perf_counter()
            self.runner.draft(self.copy, depths)
            self.controller.observe_copy(work, (perf_counter() - started) / passes)
        return plan.source

    def adopt_copy(self) -> None:
        """Records the copy once it is built. Only the step loop's thread may record."""
        if self.building and self.building.done():
            building, self.building = self.building, None
            if error := building.exception():
                logging.getLogger(__name__).warning("Going on without an int8 copy for drafts: %s", error)
            else:
                self.copy = self.startup.prepare(building.result(), longest_query=1)
