"""Reads a JSON body into a model, within limits and without holding up other requests."""

import asyncio
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from tailrace.server.text import limits
from tailrace.server.text.request import RequestError, refusal

QUICK_BYTES = 1 << 16
Model = TypeVar("Model", bound=BaseModel)
HIGH, LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# A lone surrogate, escaped or as bytes; or an emoji's first bytes alone.
HALF_CHARACTER = re.compile(
    rb"%b(?!%b)|(?<!%b)%b" % (HIGH, LOW, HIGH, LOW)
    + rb"|\xed[\xa0-\xbf][\x80-\xbf]|\xf0\x9f[\x80-\xbf]?(?![\x80-\xbf])"
)


def read_json(text: bytes) -> Any:
    """Half an emoji, left where a client cut a text short, becomes U+FFFD. Raises ValueError."""
    try:
        return from_json(text, allow_inf_nan=False)  # unlike `json`, this parser bounds nesting
    except ValueError:
        # With escaped backslashes respelled, every backslash that is left starts an escape.
        mended, count = HALF_CHARACTER.subn("\ufffd".encode(), text.replace(b"\\\\", rb"\u005c"))
        if not count:
            raise
        return from_json(mended, allow_inf_nan=False)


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
    if "json" not in request.headers.get("content-type", "").partition(";")[0].lower():
        raise RequestError("The Content-Type header must be application/json.", status=415)
    body = await request.body()
    return parse(body, model) if len(body) < QUICK_BYTES else await asyncio.to_thread(parse, body, model)
