"""Requests and clients that could take a server from everyone else, though each field is within its limit."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from yarl import URL

from tailrace.server.text import limits
from tests.api.oversized import CHAT, COMPLETE
from tests.api.scripted import HELLO

AMBIGUOUS = 'start: "x" e\ne: e e | e e e | /[a-z ]/'


def large_schema(values=30_000):
    return {"type": "array", "items": {"enum": [f"value{number:06}" for number in range(values)]}}


def with_arguments(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "a"}
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}, result], "max_tokens": 1}


def heavy_requests(length=4001, token=40):
    """The path and body of each, by name. `length` tokens, and a few more, must fit the context."""
    schema = {"prompt": ["a"] * 16, "n": 128, "max_tokens": 2, "structured_outputs": {"json": large_schema()}}
    grammar = {"prompt": "a", "n": 12, "max_tokens": 8, "structured_outputs": {"grammar": AMBIGUOUS}}
    echo = {"echo": True, "n": limits.CHOICES, "max_tokens": 1}
    fitting = min(limits.REPLY_TOKENS // (length + 1), limits.SEQUENCES) // limits.CHOICES
    scored = min(limits.REPORTED_LOGPROBS // (limits.TOP_LOGPROBS + 1) // limits.CHOICES - 1, length)
    return {
        "large schema": (COMPLETE, schema),
        "ambiguous grammar": (COMPLETE, grammar),
        "twins": (COMPLETE, {"prompt": list(range(40, 140)) * (length // 100), "n": 2, "max_tokens": 1}),
        "echo of 10 prompts": (COMPLETE, echo | {"prompt": [[token] * length] * 10}),
        "largest echo": (COMPLETE, echo | {"prompt": [[token] * length] * fitting}),
        "largest streamed echo": (COMPLETE, echo | {"prompt": [[token] * length] * fitting, "stream": True}),
        "most logprobs": (COMPLETE, echo | {"prompt": [token] * scored, "logprobs": limits.TOP_LOGPROBS}),
        "lone surrogate": (CHAT, with_arguments('{"a": "\\ud83d"}')),
        "600 levels": (CHAT, with_arguments('{"a":' * 600 + "1" + "}" * 600)),
        "4,300 digits": (COMPLETE, {"prompt": "a", "max_tokens": 10**4300 - 1}),
    }


def near_limits(rng, context, vocabulary):
    """A path, and a body with several fields just below, at or just past their limits."""

    def near(limit):
        return limit + rng.choice([-1, 0, 0, 0, 0, 0, 0, 1])

    def ids(count):
        return [token % vocabulary for token in range(40, 40 + count)]

    shared = [
        {"n": near(limits.CHOICES)},
        {"stop": [f"{index:a>{limits.STOP_LENGTH}}" for index in range(near(limits.STOPS))]},
        {"logit_bias": dict.fromkeys(ids(near(limits.TOKEN_IDS)), rng.choice([-100, 100]))},
        {"stop_token_ids": ids(near(limits.TOKEN_IDS))},
        {"temperature": near(100), "repetition_penalty": near(100), "top_k": near(vocabulary)},
        {"seed": near(2**63), "cache_salt": "a" * near(1024), "min_tokens": near(2)},
        {"structured_outputs": rng.choice([{"json": large_schema(3000)}, {"grammar": AMBIGUOUS}])},
        {"stream": True},
        {"user": "a" * (limits.BODY_BYTES - 600_000)},
    ]
    if rng.random() < 0.5:
        path, body = COMPLETE, {"prompt": "a"}
        own = [
            {"prompt": [ids(near(context - 2))] * rng.choice([1, 2, limits.SEQUENCES // limits.CHOICES])},
            {"echo": True},
            {"logprobs": near(limits.TOP_LOGPROBS)},
        ]
    else:
        path, body = CHAT, {"messages": HELLO}
        own = [
            {"messages": HELLO * rng.choice([context // 32, near(limits.MESSAGES)])},
            {"tools": [{"function": {"name": f"f{i}"}} for i in range(rng.choice([3, near(limits.TOOLS)]))]},
            {"logprobs": True, "top_logprobs": near(limits.TOP_LOGPROBS)},
            {"prediction": {"type": "content", "content": "a " * (context // 4)}},
        ]
    for fields in rng.sample(shared, 4) + rng.sample(own, 2):
        body |= fields
    return path, body | {"max_tokens": 2}


@asynccontextmanager
async def bare_connection(url):
    reader, writer = await asyncio.open_connection(URL(url).host, URL(url).port)
    try:
        yield reader, writer
    finally:
        writer.close()


async def send_large_header(url, megabytes=50):
    """Returns the status, or 0 if the server hung up first."""
    with suppress(ConnectionError):
        async with bare_connection(url) as (reader, writer):
            reply = asyncio.create_task(reader.readline())
            writer.write(b"GET /health HTTP/1.1\r\nhost: localhost\r\na: ")
            with suppress(ConnectionError):
                for _ in range(megabytes):
                    if not reply.done():
                        writer.write(b"a" * 10**6)
                        await writer.drain()
            if not reply.done() and not writer.is_closing():
                writer.write(b"\r\n\r\n")
            return int((await reply)[9:12] or 0)
    return 0


async def hold_half_sent(url, connections, seconds):
    async with AsyncExitStack() as stack:
        for _ in range(connections):
            _, writer = await stack.enter_async_context(bare_connection(url))
            writer.write(b"GET /health HTTP/1.1\r\na: " + b"a" * (limits.HEAD_BYTES - 100))
        await asyncio.sleep(seconds)


async def pipeline_and_leave(url, key, max_tokens, seconds):
    body = json.dumps({"prompt": "a", "max_tokens": max_tokens, "ignore_eos": True})
    head = f"POST {COMPLETE} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {key}\r\n"
    head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    async with bare_connection(url) as (_, writer):
        for _ in range(2):
            writer.write((head + body).encode())
            await asyncio.sleep(seconds / 2)
