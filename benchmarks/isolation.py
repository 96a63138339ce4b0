"""What one key's heavy requests cost another: its longest wait for a token, and the server's memory.

Run from the repository's root as `python -m benchmarks.isolation MODEL [FLAGS...]`. The model needs a context
of 4,096 tokens. Give `--kv-cache-memory-bytes`, since cache pages count as growth when they are first used.
"""

import asyncio
import itertools
import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import aiohttp
import psutil
import uvloop
from transformers import AutoTokenizer

from benchmarks.servers import settle
from tailrace.server.text import limits
from tests.api import heavy
from tests.servers import running_server

PATIENCE_SECONDS = 30  # after which the heavy client leaves
STEADY = {"prompt": "Once upon a time", "max_tokens": 500, "ignore_eos": True, "stream": True, "logprobs": 0}


def resident_bytes(server: psutil.Process) -> int:
    total = 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


async def post(session: aiohttp.ClientSession, path: str, body: dict) -> str:
    async with session.post(path, data=aiohttp.JsonPayload(body), headers={"x-api-key": "heavy"}) as reply:
        size = sum([len(piece) async for piece in reply.content.iter_any()])
        return f"{reply.status}, {size / 1e6:.1f} MB"


def flood(url: str) -> None:
    uvloop.run(heavy.hold_half_sent(url, limits.CONNECTIONS + 500, seconds=1))


async def flood_from_elsewhere(url: str) -> None:
    """In this process, so many sockets would hold up the client that measures."""
    process = multiprocessing.get_context("spawn").Process(target=flood, args=(url,))
    process.start()
    await asyncio.to_thread(process.join)
    assert process.exitcode == 0


async def stream_steadily(session: aiohttp.ClientSession, arrivals: list[float]) -> None:
    """One stream after another, so a wait for admission counts as a gap too."""
    while True:
        async with session.post("/v1/completions", json=STEADY, headers={"x-api-key": "steady"}) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if line.startswith(b"data: {") and json.loads(line[6:])["choices"]:
                    arrivals.append(time.monotonic())


async def measure(url: str, server: psutil.Process, longest_token: int) -> None:
    async with aiohttp.ClientSession(url) as session:
        requests = heavy.heavy_requests(token=longest_token)
        loads: dict[str, Callable[[], Awaitable[object]]] = {
            "nothing": partial(asyncio.sleep, 2),
            **{name: partial(post, session, *request) for name, request in requests.items()},
            "50 MB header": partial(heavy.send_large_header, url),
            "half-sent heads": partial(flood_from_elsewhere, url),
            "pipeline and leave": partial(heavy.pipeline_and_leave, url, "heavy", 4000, 1),
        }
        arrivals: list[float] = []
        steady = asyncio.create_task(stream_steadily(session, arrivals))
        await asyncio.sleep(2)
        for name, load in loads.items():
            arrivals[:] = [started := time.monotonic()]
            memory = [resident_bytes(server)]
            task = asyncio.create_task(asyncio.wait_for(load(), PATIENCE_SECONDS))
            while not task.done():
                await asyncio.wait([task], timeout=0.05)
                memory.append(resident_bytes(server))
            seconds = time.monotonic() - started
            outcome = "left" if isinstance(task.exception(), TimeoutError) else task.result()
            await asyncio.sleep(0.5)  # cleaning up counts too
            gap = max(b - a for a, b in itertools.pairwise([*arrivals, time.monotonic()]))
            growth = (max(memory) - memory[0]) / 1e6
            print(f"{name:22} {outcome or '':<14} {seconds:5.1f} s, gap {gap:5.2f} s, grew {growth:4.0f} MB")
        assert not steady.done(), steady.exception()
        steady.cancel()


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    vocabulary = AutoTokenizer.from_pretrained(sys.argv[1]).get_vocab()
    with running_server(*sys.argv[1:], "--api-key", "steady", "heavy") as server:
        settle(process := psutil.Process(server.process.pid))
        uvloop.run(measure(server.url, process, vocabulary[max(vocabulary, key=len)]))
