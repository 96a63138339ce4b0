"""Reads a JSON body into a model, within limits and without holding up other requests."""

import asyncio
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from tailrace.server.text import limits
from tailrace.server.text.request import RequestError, read_json, refusal

QUICK_BYTES = 1 << 16
Model = TypeVar("Model", bound=BaseModel)


def parse(body: bytes, model: type[Model]) -> Model:
    # Punctuation within strings counts too, which errs on the safe side and takes no parsing.
    if sum(map(body.count, (b"{", b"[", b":"))) > limits.BODY_NODES:
        message = f"The body has more than {limits.BODY_NODES} objects, arrays and keys."
        raise RequestError(message, status=413)
    if body.count(b",") > limits.BODY_ITEMS:
        raise RequestError(f"The body has more than {limits.BODY_ITEMS} items.", status=413)
    try:
        given = read_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise refusal(error.errors(include_url=False, include_input=False)) from None


async def read(request: Request, model: type[Model]) -> Model:
    # A web page may post other types to any address without asking, and so to a server on localhost.
    # Ollama's clients do send other types; unlike a browser, they send no origin.
    is_json = "json" in request.headers.get("content-type", "").partition(";")[0].lower()
    if not is_json and ("origin" in request.headers or not request.scope["route"].path.startswith("/api/")):
        raise RequestError("The Content-Type header must be application/json.", status=415)
    body = await request.body()
    return parse(body, model) if len(body) < QUICK_BYTES else await asyncio.to_thread(parse, body, model)
