"""Sends mixed requests from many clients at a tiny page pool, with disconnects, slow readers and bad input.

Now and then comes a heavy request, a huge header, a connection that stalls, or one that pipelines and leaves.
Fails on a server error, a hang, an answer that differs from the same request's alone, a page that does not
return, or memory that grows. Run from the repository's root as `python -m benchmarks.soak`.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families
from rich.progress import track

from benchmarks.isolation import resident_bytes
from tailrace.server.bench.prose import prose
from tests.api import heavy
from tests.servers import Server, running_server

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Random weights, large enough that every token of the context changes the logprobs.
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {
    "num_key_value_heads": 1,
    "vocab_size": 49152,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,
}
POOL_BYTES = 1 << 19  # 1,024 tokens
KEY, HEAVY_KEY = "ordinary", "heavy"
HANG_SECONDS = 120
MEMORY_GROWTH = 32e6  # bytes, over the second half of the run

BEHAVIOURS = {"whole": 35, "stream": 30, "slow reader": 5, "disconnect": 15, "bad input": 15}
MISBEHAVIOURS = {"near limits": 0.2, "heavy": 0.1, "large header": 0.5, "half sent": 0.5, "pipeline": 2}
VARIATIONS = [
    {},
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.9},
    {"n": 3},
    {"stop": ["e ", "in"]},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"structured_outputs": {"regex": "[a-z ]{5,60}"}},
]
FAULTS = [
    {"temperature": -1},
    {"max_tokens": 10**6},
    {"logit_bias": {"99999999": 1}},
    {"n": "many"},
    {"prompt": [10**9], "messages": []},
    {"prompt": "word " * 5000, "messages": [{"role": "user", "content": "word " * 5000}]},
    {"structured_outputs": {"regex": "("}},
]

Call = tuple[str, dict[str, Any]]  # a route and a body


def seeded_calls(count: int, rng: random.Random) -> list[Call]:
    text = prose(20_000)
    calls = []
    for seed in range(count):
        start = 1000 * rng.randrange(16)  # few starts, so that prefixes are shared
        prompt = text[start : start + rng.choice([10, 100, 300, 900]) + rng.randrange(50)]
        body = {"seed": seed, "max_tokens": rng.randint(1, 24)} | rng.choice(VARIATIONS)
        if seed % 30 == 1:  # outgrows its pages, and so forces preemptions
            prompt, body = prompt[:10], {"seed": seed, "max_tokens": 150, "n": 8}
        if rng.random() < 0.5:
            calls.append(
                ("/v1/completions", body | {"prompt": prompt, "logprobs": 0, "echo": seed % 10 == 0})
            )
        else:
            messages = [{"role": "user", "content": prompt}]
            calls.append(("/v1/chat/completions", body | {"messages": messages, "logprobs": True}))
    return calls


def fold(replies: list[dict[str, Any]]) -> dict[int, tuple[str, list[float], str]]:
    """Each choice's text, logprobs and ending, from a whole reply or from the chunks of a stream."""
    choices: dict[int, tuple[str, list[float], str]] = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        text, logprobs, _ = choices.get(choice["index"], ("", [], ""))
        message = choice.get("message") or choice.get("delta") or {}
        scores = choice.get("logprobs") or {}
        choices[choice["index"]] = (
            text + (choice.get("text") or message.get("content") or ""),
            logprobs
            + scores.get("token_logprobs", [token["logprob"] for token in scores.get("content", [])]),
            choice["finish_reason"],
        )
    return choices


async def ask(session: aiohttp.ClientSession, call: Call, stream: bool, pause: float = 0) -> object:
    route, body = call
    async with session.post(route, json=body | {"stream": stream}, raise_for_status=True) as response:
        if not stream:
            return fold([await response.json()])
        chunks = []
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunks.append(json.loads(line.removeprefix(b"data: ")))
                await asyncio.sleep(pause)
        return fold(chunks)


async def strain(session: aiohttp.ClientSession, call: Call, rng: random.Random) -> None:
    """Leaves before long, since such a request has much work for so small a pool."""
    (route, body), key = call, {"x-api-key": HEAVY_KEY}
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(rng.uniform(0.1, 10)),
            session.post(route, json=body, headers=key) as response,
        ):
            assert response.status in (200, 400, 429), f"{response.status}: {await response.text()}"
            await response.read()


async def misbehave(session: aiohttp.ClientSession, url: str, behaviour: str, rng: random.Random) -> None:
    context = int(SHAPE["max_position_embeddings"])
    if behaviour == "near limits":
        await strain(session, heavy.near_limits(rng, context, SHAPE["vocab_size"]), rng)
    elif behaviour == "heavy":
        await strain(session, rng.choice(list(heavy.heavy_requests(context - 12).values())), rng)
    elif behaviour == "large header":
        assert await heavy.send_large_header(url) in (0, 431)
    elif behaviour == "half sent":
        await heavy.hold_half_sent(url, 20, rng.uniform(0, 3))
    else:
        await heavy.pipeline_and_leave(url, HEAVY_KEY, 500, rng.uniform(0, 1))


async def behave(
    session: aiohttp.ClientSession, behaviour: str, call: Call, alone: object, rng: random.Random
) -> None:
    route, body = call
    if behaviour == "bad input":
        faulty = json.dumps(body | rng.choice(FAULTS))
        data = faulty[: rng.randrange(len(faulty))] if rng.random() < 0.2 else faulty
        async with session.post(route, data=data, headers={"Content-Type": "application/json"}) as response:
            assert response.status == 400, f"{response.status} for {data[-200:]}"
    elif behaviour == "disconnect":  # while sending, queued, in prefill or in mid-answer
        endless = body | {"max_tokens": 200, "ignore_eos": True}
        with suppress(TimeoutError):
            await asyncio.wait_for(
                ask(session, (route, endless), rng.random() < 0.7), 10 ** rng.uniform(-3, 0.7)
            )
    else:
        answer = await ask(session, call, behaviour != "whole", 0.02 if behaviour == "slow reader" else 0)
        assert answer == alone, f"{body} gave {answer}, but alone {alone}"


async def read_metrics(session: aiohttp.ClientSession) -> dict[str, float]:
    async with session.get("/metrics", raise_for_status=True) as response:
        families = text_string_to_metric_families(await response.text())
    return {
        sample.name.removeprefix("vllm:"): sample.value for family in families for sample in family.samples
    }


async def soak(server: Server, requests: int, clients: int, seed: int) -> None:
    rng = random.Random(seed)
    calls = seeded_calls(max(requests // 50, 30), rng)
    shares = BEHAVIOURS | MISBEHAVIOURS
    behaviours = rng.choices(list(shares), list(shares.values()), k=requests)
    plan = iter(track(list(enumerate(behaviours)), "Soaking"))
    process, memory = psutil.Process(server.process.pid), []

    async def client() -> None:
        for number, behaviour in plan:
            if number % (requests // 10) == 0:
                memory.append(resident_bytes(process))
            dice = random.Random(f"{seed} {number}")
            chosen = dice.randrange(len(calls))
            if behaviour in MISBEHAVIOURS:
                await misbehave(session, server.url, behaviour, dice)
            else:
                await behave(session, behaviour, calls[chosen], alone[chosen], dice)

    timeout, connector = aiohttp.ClientTimeout(HANG_SECONDS), aiohttp.TCPConnector(limit=0)
    key = {"x-api-key": KEY}
    async with aiohttp.ClientSession(
        server.url, headers=key, timeout=timeout, connector=connector
    ) as session:
        alone = [await ask(session, call, stream=False) for call in calls]
        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        print(f"{requests} requests in {time.perf_counter() - started:.0f} s: {dict(Counter(behaviours))}")
        await asyncio.sleep(1)  # for the last aborts
        metrics = await read_metrics(session)

    memory.append(resident_bytes(process))
    print(
        f"{metrics['generation_tokens_total']:.0f} tokens, {metrics['num_preemptions_total']:.0f} preemptions"
    )
    print("Resident MB after each tenth:", *(round(size / 1e6) for size in memory))
    for gauge in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        assert metrics[gauge] == 0, f"{gauge} is still {metrics[gauge]}"
    assert "Traceback" not in server.log, server.log[server.log.index("Traceback") :][:3000]
    assert metrics["num_preemptions_total"], "the pool was never full"
    assert memory[-1] - memory[5] < MEMORY_GROWTH, "memory grew"
    print("Passed: no server error or hang, every answer as when alone, all pages returned, memory flat.")


def save_tiny_model(folder: Path) -> None:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, set_seed

    set_seed(0)
    LlamaForCausalLM(LlamaConfig(**SHAPE)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(Path(folder))
        flags = ["--kv-cache-memory-bytes", str(POOL_BYTES), "--api-key", KEY, HEAVY_KEY]
        with running_server(folder, *flags) as server:
            uvloop.run(soak(server, arguments.requests, arguments.clients, arguments.seed))
