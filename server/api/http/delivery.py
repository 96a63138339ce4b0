"""Sends a job's reply over HTTP, and lets go of the job however that ends."""

import asyncio

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tailrace.server.api.protocols.common import Reply
from tailrace.server.service.service import Service
from tailrace.server.text.request import RequestError

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the stream back
]


class Delivery(Response):
    def __init__(self, service: Service, reply: Reply):
        super().__init__()
        self._service, self._reply = service, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._reply.job
        self._service.submit(job)
        watcher = asyncio.create_task(self._release_on_disconnect(receive))
        try:
            if job.streams:
                await self._stream(send)
            else:
                await self._service.finish(job)
                # Logprobs can make a reply take long to build.
                whole = await asyncio.to_thread(self._whole) if job.answers[0].logprobs else self._whole()
                await Response(whole, media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            self._service.release(job)

    def _whole(self) -> bytes:
        return to_json(self._reply.whole())

    async def _release_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._service.release(self._reply.job)

    async def _stream(self, send: Send) -> None:
        """All that is ready goes out in one write."""
        reply = self._reply
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        opened = False
        try:
            async for events in self._service.stream(reply.job):
                frames = [] if opened else list(reply.opening())
                opened = True
                for event in events:
                    frames += reply.frames(event)
                await send({"type": "http.response.body", "body": b"".join(frames), "more_body": True})
            last = b"".join(reply.closing())
        except RequestError as error:
            last = b"".join(() if opened else reply.opening()) + reply.failure(error)
        await send({"type": "http.response.body", "body": last})
