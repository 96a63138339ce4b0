"""Sends replies over HTTP without holding up the event loop, and stops the work when a client leaves."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tailrace.server.api.protocols.reply import Framing, Reply, Whole, write_json
from tailrace.server.service.service import Service
from tailrace.server.text.answer import Event
from tailrace.server.text.request import Json, RequestError

JSON_TYPE = (b"content-type", b"application/json")
STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the stream back
]
KEEP_ALIVE_SECONDS = 5.0  # a stream is never silent for more than twice this long
QUICK_ITEMS = 2048  # tokens, logprobs or floats: about a millisecond's work, which needs no thread
WRITE_BYTES = 256 << 10
Prepared = tuple[Service, Reply]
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


async def while_connected(receive: Receive, work: Awaitable[Result]) -> Result:
    """Cancels the work and raises ClientDisconnect if the client leaves."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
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


class JsonReply:
    def __init__(self, whole: Whole):
        self._whole = whole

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


class StreamReply:
    """Starts once the request has passed its checks, so that a refusal has a status of its own.

    If that takes long, as while a model loads, it starts anyway, and a refusal is its only event.
    """

    def __init__(self, framing: Framing, model: str, prepared: AbstractAsyncContextManager[Prepared]):
        self._framing, self._model, self._prepared = framing, model, prepared
        self._started = self._opened = False
        self._silent = False  # since the last look

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        keeper = asyncio.create_task(self._keep_alive())
        try:
            last = await while_connected(receive, self._run())
        except RequestError as error:
            if not self._started:
                raise
            last = self._framing.error(error)
        except ClientDisconnect:
            if not self._started:
                raise
            return
        finally:
            keeper.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _run(self) -> bytes:
        """All that is ready goes out in one write. Returns the last frames."""
        async with self._prepared as (service, reply):
            service.submit(reply.job)
            try:
                await self._start()
                async for events in service.stream(reply.job):
                    if reply.items_in(events) > QUICK_ITEMS:
                        await send_in_pieces(self._send, self._frames(reply, events))
                    elif frames := b"".join(self._frames(reply, events)):
                        self._silent = False
                        await self._send({"type": "http.response.body", "body": frames, "more_body": True})
                return b"".join(reply.closing())
            except RequestError as error:
                return b"".join(self._frames(reply, [])) + (
                    reply.failure(error) or self._framing.error(error)
                )
            except asyncio.CancelledError:
                reply.abandon()
                raise
            finally:
                service.release(reply.job)

    async def _start(self) -> None:
        if not self._started:
            self._started = True
            headers = [(b"content-type", self._framing.content_type), *STREAM_HEADERS]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    def _frames(self, reply: Reply, events: list[Event]) -> Iterator[bytes]:
        if not self._opened:
            self._opened = True
            yield from reply.opening()
        for event in events:
            yield from reply.frames(event)

    async def _keep_alive(self) -> None:
        """Proxies cut a silent stream: one in the queue, in a long prefill, or whose text is held back."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._silent:
                await self._start()
                frame = self._framing.keep_alive(self._model)
                await self._send({"type": "http.response.body", "body": frame, "more_body": True})
            self._silent = True
