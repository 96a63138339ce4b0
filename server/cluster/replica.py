"""One engine and the whole API, as a Ray Serve deployment."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from starlette.types import Message, Scope

from tailrace.server.api.app import create_app
from tailrace.server.service.choice import ModelChoice
from tailrace.server.service.registry import SoleRegistry
from tailrace.server.service.service import Service


class Replica:
    async def __init__(self, choice: ModelChoice, name: str, api_keys: Sequence[str]) -> None:  # type: ignore[misc]
        self._registry = SoleRegistry(Service.launch(choice, [name]))
        await self._registry.start()
        self._app = create_app(self._registry, api_keys)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        self._registry.check_health()

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """Yields the app's ASGI messages. Ray cancels this when the client leaves, which aborts the work."""
        self._registry.check_health()  # the gateway then tries another replica
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        sent: asyncio.Queue[Message | None] = asyncio.Queue(
            maxsize=1
        )  # so that a backlog leaves as one message

        async def run() -> None:
            try:
                await self._app(scope, received.get, sent.put)
            except Exception:
                await sent.put(None)
                raise
            await sent.put(None)

        task = asyncio.create_task(run())
        try:
            while message := await sent.get():
                yield message
            await task
        finally:
            task.cancel()
