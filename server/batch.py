"""OpenAI's batch files: requests in, results out, one JSON object a line."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic_core import to_json

from tailrace.server.api.app import GENERATING
from tailrace.server.api.http.parsing import parse
from tailrace.server.service.service import Service
from tailrace.server.text.request import Fields, Json, RequestError

RESULT_START = b'{"id":"batch_req_'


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


def recover_results(path: Path) -> set[str]:
    """The ids of the results so far. Removes a last line that an interruption cut short."""
    done = set()
    with path.open("a+b") as file:
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not RESULT_START.startswith(line[: len(RESULT_START)]):
                raise RequestError(
                    f"Line {number} of {path} is not a batch result; choose another output file."
                )
            if line.endswith(b"\n"):
                done.add(line.split(b'"')[3].decode())
            else:
                file.truncate(file.tell() - len(line))
    return done


async def run_requests(service: Service, lines: list[Line], at_once: int) -> AsyncIterator[Json]:
    """Yields each result as soon as it is ready. Raises RequestError only if the engine has gone."""
    running: set[asyncio.Task[Json]] = set()
    waiting = lines[::-1]
    while waiting or running:
        while waiting and len(running) < at_once:
            running.add(asyncio.create_task(_run(service, waiting.pop())))
        finished, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        if service.closed:  # these lines did not fail for any fault of theirs, so a rerun must try them
            raise RequestError(service.closed, status=503)
        for task in finished:
            yield task.result()


async def _run(service: Service, line: Line) -> Json:
    result: Json = {"id": line.id, "custom_id": line.custom_id, "response": None, "error": None}
    try:
        if line.problem:
            raise RequestError(line.problem)
        envelope = parse(line.text, Envelope)
        if envelope.url not in GENERATING:
            raise RequestError(f"url: must be one of {', '.join(GENERATING)}.")
        body = parse(to_json(envelope.body | {"stream": False}), GENERATING[envelope.url])
        job = service.frontend.prepare(body.generation())
        await service.finish(job)
    except RequestError as error:
        return result | {
            "error": {"code": error.code or "invalid_request", "message": f"Line {line.number}: {error}"}
        }
    reply = body.reply(job, service.names[0])
    return result | {"response": {"status_code": 200, "request_id": reply.id, "body": reply.whole()}}
