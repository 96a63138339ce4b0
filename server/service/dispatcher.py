"""Sends requests to the engine, and hands each of its answers to the request that it belongs to.

Nothing here waits or locks: `Service` drives it from an event loop, and `BlockingService` from threads.
"""

import logging
import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Self

from tailrace.server.engine.processes.handle import EngineHandle  # noqa: TID251
from tailrace.server.messages import Abort, Delta, EngineConfig, EngineError, Pooled, PoolRequest
from tailrace.server.service.choice import ModelChoice, TextSettings
from tailrace.server.service.loading import load_frontend
from tailrace.server.service.metrics import Metrics, Timing
from tailrace.server.service.progress import OnProgress
from tailrace.server.service.quota import Quota
from tailrace.server.service.runs import JobRun, PoolRun
from tailrace.server.text import limits
from tailrace.server.text.answer import Event
from tailrace.server.text.frontend import Frontend, Job
from tailrace.server.text.output import Output
from tailrace.server.text.pooling import Pooler
from tailrace.server.text.request import RequestError

STALL_SECONDS = 60.0
log = logging.getLogger("tailrace")


def cancelled() -> RequestError:
    return RequestError("The request was cancelled.", status=499)


class Dispatcher:
    pooler: Pooler  # of an embedder or a classifier, once it is loaded
    unread_limit: float = float("inf")  # tokens that a stream's reader may be behind

    def __init__(
        self,
        engine: EngineHandle,
        config: EngineConfig,
        names: Sequence[str],
        text_settings: TextSettings | None = None,
        metrics: Metrics | None = None,
    ):
        self.engine, self.names = engine, names
        self.adapters = {name: index for index, (name, _) in enumerate(config.adapters, 1)}
        self.metrics = metrics or Metrics(names[0])
        self.closed: str | None = None  # why no more work is done
        self.config, self.text_settings = config, text_settings or TextSettings()
        self._frontend: Frontend | None = None
        self._runs: dict[Job, JobRun] = {}
        self._sequences: dict[int, tuple[Output, JobRun, Timing]] = {}
        self._pool_runs: dict[int, PoolRun] = {}
        self.queue = Quota(limits.QUEUED_SEQUENCES, "sequences")
        self._advanced = 0.0

    @classmethod
    def launch(cls, choice: ModelChoice, names: Sequence[str] = ()) -> Self:
        """Starts an engine that lives no longer than the service, which has yet to be loaded."""
        text_settings, config = choice.text_settings(), choice.download()
        service = cls(EngineHandle(config), config, choice.names(names), text_settings)
        weakref.finalize(service, service.engine.close)
        return service

    def load(self, on_progress: OnProgress | None = None) -> None:
        """Returns once the engine is warm. Raises EngineError."""
        wait_ready = partial(self.engine.wait_ready, on_progress)
        frontend, pooler = load_frontend(self.config, self.text_settings, wait_ready)
        if pooler:
            self.pooler = pooler
        self.metrics.ready, self._frontend = frontend.ready, frontend

    def close(self, reason: str) -> None:
        """Fails every open request and all later ones. The engine's owner still has to close the engine."""
        self.closed = self.closed or reason
        for job in list(self._runs):
            self.release(job, RequestError(reason, status=503))
        for run in list(self._pool_runs.values()):
            self._release_pool(run, RequestError(reason, status=503))

    @property
    def frontend(self) -> Frontend:
        """Raises RequestError unless the service is open."""
        if self.closed or self._frontend is None:
            raise RequestError(self.closed or "The model is still loading.", status=503)
        return self._frontend

    def check_health(self) -> None:
        """Raises RequestError unless the engine is warm and, if it has work, advancing."""
        if self.frontend and self._busy and time.monotonic() - self._advanced > STALL_SECONDS:
            raise RequestError(f"The engine has not advanced for {STALL_SECONDS:.0f} s.", status=503)

    def submit(self, job: Job) -> None:
        """Starts a job, unless it has been started."""
        if job in self._runs or job.error or job.outputs[0].answer.finish:
            return
        now = self._begin()
        run = self._runs[job] = JobRun(job, open=len(job.outputs))
        for output in job.outputs:
            self._sequences[output.request.id] = output, run, Timing(now)
            self.queue.held[output.request.tenant] += 1
        self.engine.send([output.request for output in job.outputs])

    def release(self, job: Job, error: RequestError | None = None) -> None:
        """The one way out for a job that has not finished. Does nothing to one that has."""
        if run := self._runs.get(job):
            job.error = error or cancelled()
            ids = tuple(output.request.id for output in job.outputs if output.request.id in self._sequences)
            for request_id in ids:
                self._drop(request_id)
            self.engine.send(Abort(ids))
            run.wake.set()

    @property
    def _busy(self) -> bool:
        return bool(self._sequences or self._pool_runs)

    def _begin(self) -> float:
        """The time at which new work arrives. Raises RequestError if no more is done."""
        if self.closed:
            raise RequestError(self.closed, status=503)
        now = time.monotonic()
        if not self._busy:
            self._advanced = now
        return now

    def _submit_pool(self, request: PoolRequest) -> PoolRun:
        run = self._pool_runs[request.id] = PoolRun(request, self._begin())
        self.engine.send(request)
        return run

    def _release_pool(self, run: PoolRun, error: RequestError | None = None) -> None:
        if self._pool_runs.pop(run.request.id, None):
            run.error = error or cancelled()
            self.engine.send(Abort((run.request.id,)))
            run.wake.set()

    def _take_events(self, job: Job) -> list[Event]:
        if run := self._runs.get(job):
            run.unread = 0
        events, job.events = job.events, []
        return events

    def _drop(self, request_id: int) -> None:
        output, run, _ = self._sequences.pop(request_id)
        self.queue.held[output.request.tenant] -= 1
        run.open -= 1
        if not run.open:
            del self._runs[run.job]

    def _receive(self) -> None:
        """Waits for one step of the engine."""
        try:
            update = self.engine.receive()
        except EngineError as error:
            self.close(str(error))
            return
        self._advanced = time.monotonic()
        self.metrics.stats = update.stats
        for pooled in update.pooled:
            self._deliver_pooled(pooled)
        for delta in update.deltas:
            if sequence := self._sequences.get(delta.id):
                try:
                    self._deliver(delta, *sequence)
                except Exception:  # must not take the other requests of this step with it
                    log.exception("Cannot turn tokens into text")
                    self.release(
                        sequence[1].job, RequestError("Cannot turn the tokens into text.", status=500)
                    )

    def _deliver_pooled(self, pooled: Pooled) -> None:
        if run := self._pool_runs.pop(pooled.id, None):
            run.vectors = pooled.vectors
            self.metrics.pooled(self._advanced - run.arrived, len(run.request.tokens), pooled.queue_seconds)
            run.wake.set()

    def _deliver(self, delta: Delta, output: Output, run: JobRun, timing: Timing) -> None:
        request, job = output.request, run.job
        if delta.finish == "error":
            self.release(
                job, RequestError(delta.error or "The engine failed.", status=400 if request.grammar else 500)
            )
            return
        event = output.feed(delta)
        prompt_tokens = len(request.encoder_prompt or request.prompt)
        run.first_token_at = run.first_token_at or self._advanced
        self.metrics.advance(timing, self._advanced, prompt_tokens, delta)
        if event.finish:
            self.metrics.finish(timing, event.finish, prompt_tokens, len(output.answer.tokens))
            self._drop(request.id)
            if not delta.finish:
                self.engine.send(Abort((request.id,)))
        if job.streams:
            job.events.append(event)
            run.unread += len(delta.tokens)
            if run.unread > self.unread_limit:
                message = f"The client is more than {self.unread_limit} tokens behind the stream."
                self.release(job, RequestError(message, status=429))
        if job.streams or not run.open:
            run.wake.set()
