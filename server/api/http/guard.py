"""What every request passes through first: an id, the key, the size of its body, and a line in the log."""

import hmac
import re
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from hashlib import sha256

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace.server.api.http.logs import log_request, redacted
from tailrace.server.api.protocols.errors import error_response
from tailrace.server.service.quota import Quota
from tailrace.server.service.runs import Account, current_account
from tailrace.server.text import limits
from tailrace.server.text.request import RequestError

PLAIN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Guard:
    """Pure ASGI, so that a disconnect reaches the route. Any path that is not public needs a key."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], public: Collection[str]):
        self._app, self._public = app, public
        self._keys = [key.encode() for key in api_keys]
        self._memory = Quota(limits.OPEN_BYTES, "bytes of requests")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, started = Headers(scope=scope), time.monotonic()
        given_id = headers.get("x-request-id", "")
        request_id = given_id if PLAIN_ID.fullmatch(given_id) else f"req_{secrets.token_hex(12)}"
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        status, failure, account = 500, None, Account()
        current_account.set(account)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name, request_id.encode()) for name in (b"x-request-id", b"request-id")]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            if path in self._public:  # none of these reads a body
                await self._app(scope, receive, send_with_id)
            else:
                scope["tenant"] = self._tenant(headers)
                await self._pass_with_body(Request(scope, receive), send_with_id, account)
        except RequestError as error:
            status, failure = error.status, str(error)
            await error_response(error, path)(scope, receive, send_with_id)
        except ClientDisconnect:
            status, failure = 499, "The client left."
        except Exception as error:
            failure = type(error).__name__  # uvicorn logs the traceback
            raise
        finally:
            if path not in self._public:
                # The route, not the path, which is the client's own text.
                route = getattr(scope.get("route"), "path", "-")
                seconds = round(time.monotonic() - started, 3)
                facts = account.run.facts(started) if account.run else {}
                if failure := failure or facts.get("error"):
                    facts["error"] = redacted(failure)
                log_request(request_id, route, status, seconds, facts)
            account.run = None  # the connection may keep this context

    async def _pass_with_body(self, request: Request, send: Send, account: Account) -> None:
        with self._memory.hold(request.scope["tenant"], 0) as account.hold_bytes:
            waiting = [{"type": "http.request", "body": await read_body(request, account.hold_bytes)}]

            async def replay() -> Message:
                return waiting.pop() if waiting else await request.receive()

            await self._app(request.scope, replay, send)

    def _tenant(self, headers: Headers) -> int:
        """A digest of the request's key, since its cached prompts may outlast the list of keys."""
        if not self._keys:
            return 0
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        for key in self._keys:
            if any(hmac.compare_digest(offer.encode("latin-1"), key) for offer in offers):
                return int.from_bytes(sha256(key).digest())
        raise RequestError("The API key is missing or wrong.", status=401, code="invalid_api_key")


async def read_body(request: Request, on_bytes: Callable[[int], object] = lambda count: None) -> bytes:
    too_large = RequestError(f"The body is larger than the limit of {limits.BODY_BYTES} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        on_bytes(len(chunk))
        body += chunk
        if len(body) > limits.BODY_BYTES:
            raise too_large
    return bytes(body)
