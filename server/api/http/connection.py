"""One client's connection: uvicorn's HTTP/1.1, with bounds on all that a client can hold before it has a key.

A connection is either being answered, or waiting for its client to send a request. Only the second kind has
a deadline, and gives way when there are too many.
"""

import time
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from tailrace.server.api.protocols.errors import error_response
from tailrace.server.text import limits
from tailrace.server.text.request import RequestError

SLICE_BYTES = 16 << 10  # parsed at once, which is as far as a head can outrun its limit
PARTING_SECONDS = 1  # for a refused client to read why, or for a request to arrive whole at shutdown


class TooFarAhead(Exception):
    """The client has pipelined more than is kept."""


class Connection(HttpToolsProtocol):
    def __init__(self, deadlines: dict["Connection", float], capacity: int, **arguments: Any):
        """`deadlines` is shared: it has every connection that is waiting, the longest first."""
        super().__init__(**arguments)
        self._deadlines, self._capacity = deadlines, capacity
        self._current: RequestResponseCycle | None = None  # `self.cycle` is the last of a pipeline
        self._discarding = False
        self._head_bytes = 0  # received since the parser last finished a head or found some body
        self._unsent, self._unsent_since = 0, 0.0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wait(limits.REQUEST_SECONDS)
        if len(self.connections) > self._capacity:
            next(iter(self._deadlines))._cut()  # this one, if all the others are being answered

    def connection_lost(self, error: Exception | None) -> None:
        self._deadlines.pop(self, None)
        self.pipeline.clear()
        self.cycle = self._current or self.cycle  # the one that uvicorn tells
        super().connection_lost(error)

    def data_received(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), SLICE_BYTES):
            if not self._discarding:
                self._parse(view[start : start + SLICE_BYTES])

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= limits.PIPELINED_REQUESTS:
            raise TooFarAhead
        super().on_message_begin()
        if not self._is_answering():
            self._wait(limits.REQUEST_SECONDS)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= limits.HEADERS:
            raise head_too_large()
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > limits.HEAD_BYTES:
            raise head_too_large()
        if self.parser.get_method() == b"CONNECT":
            raise RequestError("This server is not a proxy.", status=405)
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.flow.resume_reading()  # behind a pipelined request too, or the client could leave unnoticed

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self.pipeline:
            if len(body) + sum(len(cycle.body) for cycle, _ in self.pipeline) > HIGH_WATER_LIMIT:
                raise TooFarAhead
        elif self in self._deadlines and not self.cycle.response_complete:
            earned = self._deadlines[self] + len(body) / limits.BODY_BYTES_PER_SECOND
            self._deadlines[self] = min(earned, time.monotonic() + limits.REQUEST_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            if self._is_answering():
                self._deadlines.pop(self, None)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # any byte would cancel uvicorn's timer for good
        if not self._is_answering() and self in self.connections:
            self._wait(limits.IDLE_SECONDS)

    def shutdown(self) -> None:
        super().shutdown()
        if self in self._deadlines and not self.transport.get_write_buffer_size():
            self._wait(PARTING_SECONDS)

    def enforce_deadline(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        if now > (self._unsent_since + limits.UNREAD_SECONDS if unsent else self._deadlines.get(self, now)):
            self._cut()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._current = cycle
        super()._start_asgi_task(cycle, app)

    def _is_answering(self) -> bool:
        return self._current is not None and not (self._current.more_body or self._current.response_complete)

    def _wait(self, seconds: float) -> None:
        self._deadlines.pop(self, None)
        self._deadlines[self] = time.monotonic() + seconds

    def _cut(self) -> None:
        self._deadlines.pop(self, None)
        self.connections.discard(self)
        self.transport.abort()

    def _parse(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__  # what a callback raised
            self._refuse(cause if isinstance(cause, RequestError) else RequestError("This is not HTTP/1.1."))
        else:
            if self._head_bytes > limits.HEAD_BYTES:
                self._refuse(head_too_large())

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
        """The parser skips the body of a request that offers an upgrade, so it gets it again without that."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._parse(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, error: RequestError) -> None:
        """Reads on without parsing, since closing on unread data would lose the reply too."""
        self._discarding = True
        self.flow.resume_reading()
        if self._current and self._is_answering():
            # The requests that came whole are answered, and the client must send the rest again.
            if self.pipeline and self.cycle.more_body:
                self.pipeline.popleft()
            self.cycle = self.pipeline[0][0] if self.pipeline else self._current
            self.cycle.keep_alive = False
            return
        if self._current and not self._current.response_complete:
            self._current.disconnected = True
            self._current.message_event.set()
        response = error_response(error, "")
        headers = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        self.transport.write(
            STATUS_LINE[error.status] + headers + b"connection: close\r\n\r\n" + response.body
        )
        self._wait(PARTING_SECONDS)


def head_too_large() -> RequestError:
    message = f"A request has at most {limits.HEADERS} headers, of {limits.HEAD_BYTES} bytes with its URL."
    return RequestError(message, status=431)
