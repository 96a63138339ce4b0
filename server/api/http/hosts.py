"""Keeps out web pages that point a name of their own at this machine (DNS rebinding)."""

import logging
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tailrace.server.api.protocols.errors import error_response
from tailrace.server.text.request import RequestError

LOCAL_NAMES = ("localhost", "*.localhost")
ADDRESS = re.compile(r"[0-9.]*|\[[0-9a-f:.]+\]")  # which nobody can point elsewhere
log = logging.getLogger("tailrace")


def host_name(host: str) -> str:
    return re.sub(r":\d*$", "", host.lower()).removesuffix(".")


class HostCheck:
    """Unlike Starlette's, it takes any address, and its refusal says what to do."""

    def __init__(self, app: ASGIApp, names: Iterable[str]):
        self._app, self._patterns = app, [*LOCAL_NAMES, *map(host_name, names)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = host_name(Headers(scope=scope).get("host", ""))
        if ADDRESS.fullmatch(name) or any(fnmatchcase(name, pattern) for pattern in self._patterns):
            await self._app(scope, receive, send)
            return
        message = f"This server does not answer for the host {name[:100]!a}; name it with --allowed-hosts."
        log.warning("%s", message)
        await error_response(RequestError(message, status=403), scope["path"])(scope, receive, send)
