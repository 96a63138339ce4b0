"""Sends replies over HTTP without holding up the event loop, and stops the work when a client leaves."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tailrace.server.api.protocols.reply import Reply, Whole, write_json
from tailrace.server.service.service import Service
from tailrace.server.text.answer import Event
from tailrace.server.text.request import Json, RequestError

JSON_TYPE = (b"content-type", b"application/json")
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the stream back
]
KEEP_ALIVE_SECONDS = 5.0  # a stream is never silent for twice this long
QUICK_ITEMS = 2048  # tokens, logprobs or floats: about a millisecond's work, which needs no thread
WRITE_BYTES = 256 << 10
Result = TypeVar("Result")


def json_pieces(whole: Json) -> Iterator[bytes]:
    """An iterator in it is written entry by entry, since writing a value holds the GIL throughout."""
    for place, (key, value) in enumerate(whole.items()):
        yield b'%b"%b":' % (b"," if place else b"{", key.encode())
        if isinstance(value, Iterator):
            yield b"["
            yield from (b"," * bool(index) + write_json(entry) for index, entry in enumerate(value))
            yield b"]"
        else:
            yield write_json(value)
    yield b"}"


async def send_in_pieces(send: Send, pieces: Iterable[bytes]) -> None:
    """They are built on a thread, and no faster than the client reads."""
    remaining = iter(pieces)

    def next_write() -> bytes:
        data = bytearray()
        while len(data) < WRITE_BYTES and (piece := next(remaining, None)) is not None:
            data += piece
        return bytes(data)

    while data := await asyncio.to_thread(next_write):
        await send({"type": "http.response.body", "body": data, "more_body": True})


async def disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def while_connected(receive: Receive, work: Awaitable[Result]) -> Result:
    """Cancels the work and raises ClientDisconnect if the client leaves."""

    async def watch() -> None:
        await disconnect(receive)
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ClientDisconnect from None


class JsonReply(Response):
    def __init__(self, whole: Whole):
        self._whole, self.background = whole, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._whole.items <= QUICK_ITEMS:
            body = write_json(self._whole.json)
            headers = [JSON_TYPE, (b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        else:
            await send({"type": "http.response.start", "status": 200, "headers": [JSON_TYPE]})
            await while_connected(receive, send_in_pieces(send, json_pieces(self._whole.json)))
            body = b""
        await send({"type": "http.response.body", "body": body})


class EventStream(Response):
    """Lets go of the job however the stream ends."""

    def __init__(self, service: Service, reply: Reply):
        self._service, self._reply, self.background = service, reply, None
        self._opened = self._silent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.submit(self._reply.job)
        watcher = asyncio.create_task(self._watch(receive, send))
        try:
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            last = await self._stream(send)
        finally:
            watcher.cancel()
            self._service.release(self._reply.job)
        await send({"type": "http.response.body", "body": last})

    async def _stream(self, send: Send) -> bytes:
        """All that is ready goes out in one write. Returns the last frames."""
        reply = self._reply
        try:
            async for events in self._service.stream(reply.job):
                if reply.items_in(events) > QUICK_ITEMS:
                    await send_in_pieces(send, self._frames(events))
                elif frames := b"".join(self._frames(events)):
                    self._silent = False
                    await send({"type": "http.response.body", "body": frames, "more_body": True})
            return b"".join(reply.closing())
        except RequestError as error:
            return b"".join(self._frames([])) + reply.failure(error)

    def _frames(self, events: list[Event]) -> Iterator[bytes]:
        if not self._opened:
            self._opened = True
            yield from self._reply.opening()
        for event in events:
            yield from self._reply.frames(event)

    async def _watch(self, receive: Receive, send: Send) -> None:
        """Proxies cut a silent stream: one in the queue, in a long prefill, or whose text is held back."""
        while True:
            self._silent = True
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await disconnect(receive)
                break
            except TimeoutError:
                if self._silent:
                    await send(
                        {"type": "http.response.body", "body": self._reply.keep_alive, "more_body": True}
                    )
        self._service.release(self._reply.job)
