"""A response's id names its conversation, so that a gateway finds the replica which stored it."""

import hashlib

from pydantic_core import to_json

PREFIX = "resp_"
DIGITS = 16


def conversation_digest(first_question: object) -> str:
    return hashlib.sha256(to_json(first_question)).hexdigest()[:DIGITS]


def digest_in(response_id: str) -> str:
    return response_id.removeprefix(PREFIX)[:DIGITS]
