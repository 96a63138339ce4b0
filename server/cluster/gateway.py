"""Passes each HTTP request to the replica that is likeliest to have its prefix cached."""

import asyncio
import re
from typing import Any

from pydantic_core import from_json
from ray.exceptions import RayError
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tailrace.server.api.http.guard import read_body
from tailrace.server.api.protocols.errors import error_response
from tailrace.server.api.protocols.responses.ids import conversation_digest, digest_in
from tailrace.server.text.request import RequestError

PROMPT_START = 256  # characters or token ids
ATTEMPTS = 4
STORED_RESPONSE = re.compile(r"/v1/responses/(\w+)")
SCOPE_KEYS = (
    "type",
    "asgi",
    "http_version",
    "method",
    "scheme",
    "path",
    "root_path",
    "query_string",
    "headers",
)


def affinity(body: bytes) -> str:
    """Equal for all turns of a conversation. Empty, which lets any replica answer, if there is no prompt."""
    try:
        fields = from_json(body)
    except ValueError:
        return ""
    match fields:
        case {"previous_response_id": str(stored)}:
            return digest_in(stored)
        case {"messages": list(turns)} | {"input": list(turns)}:
            # Not the system prompt, which many conversations share and every replica will soon hold.
            questions = (turn for turn in turns if isinstance(turn, dict) and turn.get("role") == "user")
            start = _text(next(questions, {}).get("content"))
        case {"input": str(start)}:
            pass
        case {"prompt": str(prompt) | list(prompt)}:
            start = prompt[:PROMPT_START]
        case _:
            return ""
    return conversation_digest(start)


def _text(content: Any) -> Any:
    """A client may respell a turn as parts, or move `cache_control` marks between them."""
    if isinstance(content, list):
        return "\n".join(str(part.get("text")) for part in content if isinstance(part, dict))
    return content


class Gateway:
    def __init__(self, replicas: Any) -> None:
        self._replicas = replicas.options(stream=True)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def forward(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return
            request = Request(scope, receive)
            try:
                body = await read_body(request)
                session = request.headers.get("x-session-id") or affinity(body)
                if not session and (stored := STORED_RESPONSE.search(scope["path"])):
                    session = digest_in(stored[1])
                await self._relay({key: scope[key] for key in SCOPE_KEYS}, body, session, send)
            except RequestError as error:
                await error_response(error, scope["path"])(scope, receive, send)

        return forward

    async def _relay(self, scope: Scope, body: bytes, session: str, send: Send) -> None:
        """A request whose replica fails moves to another, unless its reply has begun."""
        for attempt in range(ATTEMPTS):
            messages = self._replicas.options(session_id=session).respond.remote(scope, body)
            begun = False
            try:
                async for message in messages:
                    begun = True
                    await send(message)
                return
            except RayError:
                if begun:
                    raise
            session = ""
            await asyncio.sleep(0.2 * 2**attempt)
        raise RequestError("No replica could answer.", status=503)
