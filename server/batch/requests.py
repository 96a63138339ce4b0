"""Reads a batch's requests and runs them. Whatever is wrong with one line is that line's result."""

import asyncio
import hashlib
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic_core import to_json

from tailrace.server.api.http.parsing import parse
from tailrace.server.api.protocols.reply import write_json
from tailrace.server.api.routes import ROUTES, Routes
from tailrace.server.service.service import Service
from tailrace.server.text.request import Fields, Json, RequestError


class Named(Fields):
    custom_id: str


class Envelope(Named):
    method: Literal["POST"] = "POST"
    url: str
    body: Json


class Line(NamedTuple):
    id: str  # follows from the text, so a rerun knows a line wherever it has moved, and runs an edited one
    number: int
    text: bytes
    custom_id: str | None
    problem: str | None


def read_requests(path: Path) -> Iterator[Line]:
    copies: Counter[bytes] = Counter()
    first_use: dict[str, int] = {}
    for number, raw in enumerate(path.read_bytes().splitlines(), 1):
        if not (text := raw.removeprefix(b"\xef\xbb\xbf").strip()):
            continue
        copies[text] += 1
        digest = hashlib.sha256(b"%d %b" % (copies[text], text)).hexdigest()
        custom_id = problem = None
        try:
            custom_id = parse(text, Named).custom_id
        except RequestError as error:
            problem = f"each line must be one JSON object with a custom_id, in UTF-8. {error}"
        else:
            if first_use.setdefault(custom_id, number) != number:
                problem = f"custom_id: line {first_use[custom_id]} has the same one."
        yield Line(f"batch_req_{digest[:24]}", number, text, custom_id, problem)


class Result(NamedTuple):
    id: str
    text: bytes  # its line in the results file
    error: str | None


class BatchRunner:
    def __init__(self, service: Service, model_digest: str):
        self._service, self._routes, self._model_digest = service, Routes(service), model_digest
        service.queue.limit = math.inf  # there is no other key to be fair to

    async def run(self, lines: list[Line], at_once: int) -> AsyncIterator[Result]:
        """Yields each result as soon as it is ready. Raises RequestError only if the engine has gone."""
        running: set[asyncio.Task[Result]] = set()
        waiting = lines[::-1]
        while waiting or running:
            while waiting and len(running) < at_once:
                running.add(asyncio.create_task(self._result(waiting.pop())))
            finished, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            if self._service.closed:  # these lines did not fail for any fault of theirs
                raise RequestError(self._service.closed, status=503)
            for task in finished:
                yield task.result()

    async def _result(self, line: Line) -> Result:
        result: Json = {"id": line.id, "custom_id": line.custom_id, "response": None, "error": None}
        try:
            body = await self._answer(line)
            response = {"status_code": 200, "request_id": body.get("id", line.id), "body": body}
            text = write_json(result | {"response": response, "model_digest": self._model_digest})
            return Result(line.id, text, None)
        except RequestError as error:
            code, cause = error.code or "invalid_request", str(error)
        except Exception as error:  # a fault of ours must not cost the other lines their answers
            code, cause = "server_error", repr(error)[:300]
        message = f"Line {line.number}: {cause}".encode(errors="backslashreplace").decode()
        return Result(line.id, write_json(result | {"error": {"code": code, "message": message}}), message)

    async def _answer(self, line: Line) -> Json:
        if line.problem:
            raise RequestError(line.problem)
        envelope = parse(line.text, Envelope)
        if envelope.url not in ROUTES:
            raise RequestError(f"url: must be one of {', '.join(ROUTES)}.")
        body = parse(to_json(envelope.body | {"stream": False}), ROUTES[envelope.url])
        name = body.model if body.model and body.model in self._service.adapters else self._service.names[0]
        return (await self._routes.answer(body, name)).json
