"""Closed-loop streaming clients for an OpenAI-compatible server. Light, since they may share its cores."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import uvloop

from tailrace.server.bench.figures import Advance, Trace
from tailrace.server.bench.workloads import TEMPERATURE, TOP_K, BenchError, DrawnWorkload

JsonBody = dict[str, Any]

# Events are searched, not parsed. Generated text cannot match, since JSON escapes its quotes.
_USAGE = re.compile(rb'"(?:completion|output)_tokens": ?(\d+)')
_ERROR = re.compile(rb'"error": ?[{"]')


class RemoteTarget:
    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        """Asks the server for its model's name, unless that is given, and context length."""
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1/"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        cards = {card["id"]: card for card in uvloop.run(self._list_models())}
        self.model: str = model or next(iter(cards))
        self.context: int | None = cards.get(self.model, {}).get("max_model_len")

    def run(self, job: DrawnWorkload, advance: Advance) -> list[Trace]:
        bodies = [self.body(job.output_tokens, prompt=prompt) for prompt in job.prompts]
        return uvloop.run(self.stream_all("completions", bodies, job.clients, advance))

    def body(self, output_tokens: int, **fields: Any) -> JsonBody:
        return {
            "model": self.model,
            "max_tokens": output_tokens,
            "temperature": TEMPERATURE,
            "top_k": TOP_K,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | fields

    async def stream_all(
        self, route: str, bodies: Iterable[JsonBody], clients: int, advance: Advance
    ) -> list[Trace]:
        """Each client sends the next request as soon as its last one ends."""
        waiting = iter(bodies)
        traces = []

        async def client() -> None:
            for body in waiting:
                traces.append(await _stream(session, self._url + route, body, advance))

        async with self._session() as session:
            await asyncio.gather(*(client() for _ in range(clients)))
        return traces

    async def _list_models(self) -> list[JsonBody]:
        async with self._session() as session, session.get(self._url + "models") as response:
            await _require_success(response)
            return (await response.json())["data"]

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[aiohttp.ClientSession]:
        # llama.cpp drops a connection after a stream, without saying that it will.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=1800)
        try:
            async with aiohttp.ClientSession(
                connector=connector, headers=self._headers, timeout=timeout
            ) as session:
                yield session
        except aiohttp.ClientError as error:
            raise BenchError(f"A request to {self._url} failed: {error!r}") from error


async def _stream(session: aiohttp.ClientSession, url: str, body: JsonBody, advance: Advance) -> Trace:
    trace = Trace()
    async with session.post(url, json=body) as response:
        await _require_success(response)
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            if _ERROR.search(line):
                raise BenchError(f"A stream failed: {line.decode().strip()}")
            trace.arrivals.append(time.perf_counter())
            if usage := _USAGE.search(line):
                trace.tokens = int(usage[1])
            advance(1)
    if trace.tokens != body["max_tokens"]:
        raise BenchError(
            f"The server reported {trace.tokens} output tokens, not {body['max_tokens']}; "
            "it must support ignore_eos and stream_options.include_usage."
        )
    advance(trace.tokens - len(trace.arrivals))  # events only approximate tokens
    return trace


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise BenchError(f"{response.url} answered {response.status}: {(await response.text())[:500]}")
