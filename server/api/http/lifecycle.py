"""Listens from before the engine is warm until the last request has drained, or either process fails."""

import asyncio
import gc
import logging
import resource
import socket
import time
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from tailrace.server.api.http.connection import Connection
from tailrace.server.messages import EngineError
from tailrace.server.service.progress import OnProgress
from tailrace.server.service.registry import Registry
from tailrace.server.service.throughput import log_throughput
from tailrace.server.text import limits

SPARE_FILES = 128  # of those that a process may open, for all but connections
SWEEP_SECONDS = 0.5
log = logging.getLogger("tailrace")


class Server(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        registry: Registry,
        display: AbstractContextManager[OnProgress | None],
        drain_seconds: int,
        certificate: Path | None = None,
        private_key: Path | None = None,
    ):
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        protocol: Any = partial(Connection, {}, min(limits.CONNECTIONS, files - SPARE_FILES))
        config = uvicorn.Config(
            app,
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            # Open requests get their error at the deadline. A client that does not read it is then cut off.
            timeout_graceful_shutdown=drain_seconds + 1,
            ssl_certfile=certificate,
            ssl_keyfile=private_key,
        )
        try:
            config.load()
        except OSError as error:
            raise EngineError(f"Cannot use the certificate {certificate} and its key: {error}") from error
        super().__init__(config)
        self._registry, self._display, self._drain_seconds = registry, display, drain_seconds
        self._failure: str | None = None

    def run_on(self, listener: socket.socket) -> None:
        """Raises EngineError if the engine could not start, or has died."""
        host, port = listener.getsockname()[:2]
        self._url = (
            f"{'https' if self.config.ssl else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        )
        self.run([listener])
        if self._failure:
            raise EngineError(self._failure)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        chores = [self._load(), self._enforce_deadlines()]
        chores += [log_throughput(model.metrics) for model in self._registry.models]
        self._chores = list(map(asyncio.create_task, chores))

    async def _enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                cast(Connection, connection).enforce_deadline(now)

    async def _load(self) -> None:
        try:
            with self._display as on_progress:
                description = await self._registry.start(on_progress)
        except EngineError as error:
            self._registry.close(str(error))
            return
        except Exception as error:
            log.exception("Start-up failed")
            self._registry.close(f"Start-up failed: {error}")
            return
        gc.freeze()  # a full collection would otherwise walk all that was imported, and stall every stream
        names = ", ".join(model.names[0] for model in self._registry.models)
        log.info("Serving %s at %s (%s)", names, self._url, description)

    async def on_tick(self, counter: int) -> bool:
        if self._registry.closed:
            self._failure = self._registry.closed
            self.config.timeout_graceful_shutdown = 1
        return await super().on_tick(counter) or self._failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        reason = "The server is shutting down."
        asyncio.get_running_loop().call_later(self._drain_seconds, self._registry.close, reason)
        await super().shutdown(sockets)
        self._registry.close(reason)
        self._registry.stop_engines()  # which also ends the wait for one that is still loading
