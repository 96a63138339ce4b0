"""Runs jobs on the engine.

Asyncio uses `start`, `prepare`, and `finish` or `stream`; threads use `load`, and `wait` or `iterate`.
"""

import asyncio
import logging
import os
import select
import threading
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tailrace.server.engine.processes.handle import EngineHandle
from tailrace.server.messages import Abort, Delta, EngineConfig, EngineError, Progress
from tailrace.server.service.metrics import Metrics, Timing
from tailrace.server.text import limits
from tailrace.server.text.answer import Event
from tailrace.server.text.frontend import Frontend, Job
from tailrace.server.text.output import Output
from tailrace.server.text.request import Generation, RequestError
from tailrace.server.text.template import ChatTemplate
from tailrace.server.text.tokenizer import Tokenizer

STALL_SECONDS = 60.0
PREPARING_THREADS = 2  # per key
CATCH_UP_STEPS = 8
Result = TypeVar("Result")
log = logging.getLogger("tailrace")


@dataclass(slots=True)
class Run:
    """A job while the engine has any of its sequences."""

    job: Job
    open: int
    unread: int = 0  # tokens
    wake: asyncio.Event = field(default_factory=asyncio.Event)


class Service:
    def __init__(
        self,
        engine: EngineHandle,
        config: EngineConfig,
        names: Sequence[str],
        chat_template: str | None = None,
    ):
        self.engine, self.names = engine, names
        self.metrics = Metrics(names[0])
        self.closed: str | None = None  # why no more work is done
        self._config, self._chat_template = config, chat_template
        self._frontend: Frontend | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._runs: dict[Job, Run] = {}
        self._sequences: dict[int, tuple[Output, Run, Timing]] = {}
        self._queued: Counter[int] = Counter()  # by tenant
        self._preparing: dict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(PREPARING_THREADS)
        )
        self._advanced = 0.0
        self._lock = threading.RLock()  # whichever thread holds it reads the engine for all

    def load(self, on_progress: Callable[[Progress], object] = lambda progress: None) -> None:
        """Loads the tokenizer while the engine warms up, then waits for it. Raises EngineError."""
        tokenizer = Tokenizer(Path(self._config.tokenizer or self._config.model), Path(self._config.model))
        has_template = self._chat_template or tokenizer.pretrained.chat_template
        template = ChatTemplate(tokenizer, self._chat_template) if has_template else None
        self.metrics.ready = self.engine.wait_ready(on_progress)
        self._frontend = Frontend(tokenizer, template, self.metrics.ready)

    async def start(self, on_progress: Callable[[Progress], object] = lambda progress: None) -> None:
        await asyncio.to_thread(self.load, on_progress)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.engine.fileno(), self._catch_up)
        os.set_blocking(self.engine.fileno(), True)  # which uvloop undoes; long messages need it

    def close(self, reason: str) -> None:
        """Fails every open job and all later ones. The engine's owner still has to close the engine."""
        if self.closed:
            return
        self.closed = reason
        if self._loop:
            self._loop.remove_reader(self.engine.fileno())
        for job in list(self._runs):
            self.release(job, RequestError(reason, status=503))

    @property
    def frontend(self) -> Frontend:
        """Raises RequestError unless the service is open."""
        if self.closed or self._frontend is None:
            raise RequestError(self.closed or "The model is still loading.", status=503)
        return self._frontend

    def check_health(self) -> None:
        """Raises RequestError unless the engine is warm and, if it has work, advancing."""
        if self.frontend and self._sequences and time.monotonic() - self._advanced > STALL_SECONDS:
            raise RequestError(f"The engine has not advanced for {STALL_SECONDS:.0f} s.", status=503)

    async def prepare(self, generation: Generation, tenant: int = 0) -> Job:
        job = await self.offload(lambda frontend: frontend.prepare(generation, tenant), tenant)
        self._check_queue(tenant, len(job.outputs))
        return job

    async def offload(self, work: Callable[[Frontend], Result], tenant: int) -> Result:
        """Runs `work` off the event loop, where no key can take all the threads."""
        frontend = self.frontend
        self._check_queue(tenant, 1)
        self._queued[tenant] += 1
        try:
            async with self._preparing[tenant]:
                return await asyncio.to_thread(work, frontend)
        finally:
            self._queued[tenant] -= 1

    def submit(self, job: Job) -> None:
        """Starts a job, unless it has been started."""
        with self._lock:
            if job in self._runs or job.error or job.outputs[0].answer.finish:
                return
            if self.closed:
                raise RequestError(self.closed, status=503)
            now = time.monotonic()
            if not self._sequences:
                self._advanced = now
            run = self._runs[job] = Run(job, open=len(job.outputs))
            for output in job.outputs:
                self._sequences[output.request.id] = output, run, Timing(now)
                self._queued[output.request.tenant] += 1
            self.engine.send([output.request for output in job.outputs])

    def release(self, job: Job, error: RequestError | None = None) -> None:
        """The one way out for a job that has not finished. Does nothing to one that has."""
        with self._lock:
            if run := self._runs.get(job):
                job.error = error or RequestError("The request was cancelled.", status=499)
                ids = tuple(
                    output.request.id for output in job.outputs if output.request.id in self._sequences
                )
                for request_id in ids:
                    self._drop(request_id)
                self.engine.send(Abort(ids))
                run.wake.set()

    async def stream(self, job: Job) -> AsyncIterator[list[Event]]:
        """Yields all the events that are ready at once. Raises RequestError if the job fails."""
        self.submit(job)
        try:
            while True:
                run = self._runs.get(job)
                if job.events:
                    yield self._take_events(job)
                elif run:
                    run.wake.clear()
                    await run.wake.wait()
                else:
                    break
        finally:
            self.release(job)
        if job.error:
            raise job.error

    async def finish(self, job: Job) -> None:
        async for _ in self.stream(job):
            pass

    def iterate(self, job: Job) -> Iterator[Event]:
        self.submit(job)
        try:
            while job.events or job in self._runs:
                with self._lock:
                    if not job.events and job in self._runs:
                        self._receive()
                    events = self._take_events(job)
                yield from events
        finally:
            self.release(job)
        if job.error:
            raise job.error

    def wait(self, job: Job) -> None:
        for _ in self.iterate(job):
            pass

    def _check_queue(self, tenant: int, more: int) -> None:
        if self._queued[tenant] + more > limits.QUEUED_SEQUENCES:
            message = (
                f"The queue holds at most {limits.QUEUED_SEQUENCES} sequences for one key. Try again later."
            )
            raise RequestError(message, status=429)

    def _take_events(self, job: Job) -> list[Event]:
        if run := self._runs.get(job):
            run.unread = 0
        events, job.events = job.events, []
        return events

    def _drop(self, request_id: int) -> None:
        output, run, _ = self._sequences.pop(request_id)
        self._queued[output.request.tenant] -= 1
        run.open -= 1
        if not run.open:
            del self._runs[run.job]

    def _catch_up(self) -> None:
        """When the engine is ahead, several of its steps share one write to each client."""
        waiting = select.poll()
        waiting.register(self.engine, select.POLLIN)
        for _ in range(CATCH_UP_STEPS):
            self._receive()
            if self.closed or not waiting.poll(0):
                break

    def _receive(self) -> None:
        try:
            update = self.engine.receive()
        except EngineError as error:
            self.close(str(error))
            return
        self._advanced = time.monotonic()
        self.metrics.stats = update.stats
        generated = 0
        for delta in update.deltas:
            if sequence := self._sequences.get(delta.id):
                generated += len(delta.tokens)
                try:
                    self._deliver(delta, *sequence)
                except Exception:  # must not take the other requests of this step with it
                    log.exception("Cannot turn tokens into text")
                    self.release(
                        sequence[1].job, RequestError("Cannot turn the tokens into text.", status=500)
                    )
        self.metrics.generated.inc(generated)

    def _deliver(self, delta: Delta, output: Output, run: Run, timing: Timing) -> None:
        request, job = output.request, run.job
        if delta.finish == "error":
            self.release(
                job, RequestError(delta.error or "The engine failed.", status=400 if request.grammar else 500)
            )
            return
        event = output.feed(delta)
        self.metrics.advance(timing, self._advanced, len(request.prompt), delta.queue_seconds)
        if event.finish:
            self.metrics.finish(timing, event.finish, len(request.prompt), len(output.answer.tokens))
            self._drop(request.id)
            if not delta.finish:
                self.engine.send(Abort((request.id,)))
        if job.streams:
            job.events.append(event)
            run.unread += len(delta.tokens)
            if self._loop and run.unread > limits.UNREAD_TOKENS:
                message = f"The client is more than {limits.UNREAD_TOKENS} tokens behind the stream."
                self.release(job, RequestError(message, status=429))
        if job.streams or not run.open:
            run.wake.set()
