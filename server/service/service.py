"""Runs requests for an event loop, within each key's quota."""

import asyncio
import os
import select
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from tailrace.server.messages import PoolRequest
from tailrace.server.service.dispatcher import Dispatcher
from tailrace.server.service.progress import OnProgress
from tailrace.server.service.quota import job_bytes, pool_bytes
from tailrace.server.service.runs import Account, current_account
from tailrace.server.text import limits
from tailrace.server.text.answer import Event
from tailrace.server.text.frontend import Frontend, Job
from tailrace.server.text.request import Generation

PREPARING_THREADS = 2  # per key
CATCH_UP_STEPS = 8
Result = TypeVar("Result")


class Service(Dispatcher):
    unread_limit = limits.UNREAD_TOKENS

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._threads: dict[int, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(PREPARING_THREADS)
        )

    async def start(self, on_progress: OnProgress | None = None) -> None:
        await asyncio.to_thread(self.load, on_progress)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.engine.fileno(), self._catch_up)
        os.set_blocking(self.engine.fileno(), True)  # which uvloop undoes; long messages need it

    def close(self, reason: str) -> None:
        if self._loop and not self.closed:
            self._loop.remove_reader(self.engine.fileno())
        super().close(reason)

    async def prepare(self, make_generation: Callable[[], Generation], tenant: int = 0) -> Job:
        job = await self.offload(lambda frontend: frontend.prepare(make_generation(), tenant), tenant)
        self.queue.check(tenant, len(job.outputs))
        current_account.get(Account()).hold_bytes(job_bytes(job))
        return job

    async def offload(self, work: Callable[[Frontend], Result], tenant: int) -> Result:
        """Runs `work` off the event loop, on threads that are this key's own."""
        frontend = self.frontend
        with self.queue.hold(tenant, 1):
            return await asyncio.get_running_loop().run_in_executor(self._threads[tenant], work, frontend)

    def submit(self, job: Job) -> None:
        super().submit(job)
        if run := self._runs.get(job):
            current_account.get(Account()).run = run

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

    async def pool(self, request: PoolRequest) -> np.ndarray:
        """Cancelling this stops the work."""
        account = current_account.get(Account())
        account.hold_bytes(pool_bytes(request, self.frontend.ready.output_size))
        with self.queue.hold(request.tenant, 1):
            run = account.run = self._submit_pool(request)
            try:
                await run.wake.wait()
            finally:
                self._release_pool(run)
        return run.result()

    def _catch_up(self) -> None:
        """When the engine is ahead, several of its steps share one write to each client."""
        waiting = select.poll()
        waiting.register(self.engine, select.POLLIN)
        for _ in range(CATCH_UP_STEPS):
            self._receive()
            if self.closed or not waiting.poll(0):
                break
