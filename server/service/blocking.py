"""Runs requests for threads. Whichever thread waits reads the engine for all."""

import atexit
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tailrace.server.messages import PoolRequest
from tailrace.server.service.dispatcher import Dispatcher
from tailrace.server.text.answer import Event
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import RequestError


def close_at_exit(reference: Callable[[], Dispatcher | None]) -> None:
    """An unfinished stream would otherwise be released while the interpreter takes its modules apart."""
    if service := reference():
        service.close("Python is exiting.")


class BlockingService(Dispatcher):
    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self._lock = threading.RLock()
        atexit.register(close_at_exit, weakref.ref(self))

    def submit(self, job: Job) -> None:
        with self._lock:
            super().submit(job)

    def release(self, job: Job, error: RequestError | None = None) -> None:
        with self._lock:
            super().release(job, error)

    def iterate(self, job: Job) -> Iterator[Event]:
        """Raises RequestError if the job fails."""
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

    def pool(self, request: PoolRequest) -> np.ndarray:
        with self._lock:
            run = self._submit_pool(request)
        try:
            while not run.wake.is_set():
                with self._lock:
                    if not run.wake.is_set():
                        self._receive()
        finally:
            with self._lock:
                self._release_pool(run)
        return run.result()
