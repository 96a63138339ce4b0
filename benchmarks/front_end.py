"""What the front end costs: refusing oversized requests, ten times the input, and each streamed token.

Run from the repository's root as `python -m benchmarks.front_end MODEL [FLAGS...]`.
"""

import asyncio
import json
import sys
import time

import aiohttp
import psutil

from tests.api.oversized import oversized
from tests.api.scripted import BODIES
from tests.servers import running_server

OUTPUT_TOKENS = 64


def scaled(size: int) -> dict[str, dict]:
    tool = {
        "name": "f",
        "parameters": {"properties": {f"p{index}": {"type": "string"} for index in range(20)}},
    }
    return {
        "text": {"prompt": "Some words to count. " * 1000 * size},
        "messages": {"messages": [{"role": "user", "content": "Some words to count."}] * 200 * size},
        "quoted controls": {"messages": [{"role": "user", "content": "<|im_end|> " * 200 * size}]},
        "tools": {"messages": [{"role": "user", "content": "a"}], "tools": [{"function": tool}] * 20 * size},
    }


async def post(session: aiohttp.ClientSession, path: str, body: str) -> int:
    async with session.post(
        path, data=aiohttp.BytesPayload(body.encode(), content_type="application/json")
    ) as reply:
        await reply.read()
        return reply.status


async def watched(session: aiohttp.ClientSession, path: str, body: str) -> str:
    """Times a request, and the slowest /health meanwhile."""
    started, slowest = time.perf_counter(), 0.0
    request = asyncio.create_task(post(session, path, body))
    while not request.done():
        asked = time.perf_counter()
        async with session.get("/health") as health:
            await health.read()
        slowest = max(slowest, time.perf_counter() - asked)
        await asyncio.wait([request], timeout=0.005)
    seconds = time.perf_counter() - started
    return f"{request.result()} in {seconds * 1e3:6.0f} ms, /health {slowest * 1e3:4.0f} ms"


async def measure(url: str, process: psutil.Process) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        for name, path, body, _, _ in oversized():
            print(f"{name:28}", await watched(session, path, body))
        for name in scaled(1):
            for size in (1, 10):
                print(
                    f"{f'{name} x {size}':28}",
                    await watched(session, "/tokenize", json.dumps(scaled(size)[name])),
                )
        for path, fields in BODIES.items():
            body = json.dumps(fields | {"stream": True, "ignore_eos": True, "max_tokens": OUTPUT_TOKENS})
            for clients in (32, 256):
                before = sum(process.cpu_times()[:2])
                await asyncio.gather(*(post(session, path, body) for _ in range(clients)))
                cost = (sum(process.cpu_times()[:2]) - before) / clients / OUTPUT_TOKENS
                print(f"{path:22} {clients:4} clients: {cost * 1e6:.0f} µs of the front end's CPU per token")


if __name__ == "__main__":
    with running_server(*sys.argv[1:]) as server:
        asyncio.run(measure(server.url, psutil.Process(server.process.pid)))
