"""Several models behind one port. Run from the repository's root as `python -m benchmarks.several_models`.

`speed A B` compares each model with a server of its own, and both at once with taking turns.
`soak A B C D --memory-budget SIZE` swaps them under load and kills engines. It fails if a request is lost
without its engine's death, if an answer differs from that of a server with one model, or past the budget.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import aiohttp
import psutil
import uvloop

from benchmarks.servers import settle
from tailrace.server.bench.prose import prose
from tests.servers import Server, running_server

SEEDS = 6
TEXT = prose(10_000)
LOADS = {"solo": (1, 128), "crowd": (16, 48)}  # clients, and tokens for each


async def complete(session: aiohttp.ClientSession, model: str, seed: int, tokens: int) -> tuple[int, object]:
    prompt = TEXT[200 * seed :][:200]
    body = {"model": model, "prompt": prompt, "seed": seed, "max_tokens": tokens, "ignore_eos": True}
    async with session.post(
        "/v1/completions", json=body | {"logprobs": 0, "cache_salt": str(random.random())}
    ) as reply:
        answer = await reply.json()
        return reply.status, answer.get("choices") or answer["error"]["message"]


def run_together(url: str, model: str, clients: int, tokens: int) -> tuple[float, list]:
    async def run() -> list:
        async with aiohttp.ClientSession(url) as session:
            return await asyncio.gather(*(complete(session, model, seed, tokens) for seed in range(clients)))

    started = time.perf_counter()
    answers = uvloop.run(run())
    assert {status for status, _ in answers} == {200}, answers
    return time.perf_counter() - started, answers


def speed(models: list[str], rounds: int) -> None:
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        own = {model: stack.enter_context(running_server(model)) for model in models}
        shared = stack.enter_context(running_server(*models))
        for server in (*own.values(), shared):
            settle(psutil.Process(server.process.pid))
        for load, sizes in LOADS.items():
            seconds: dict[str, list[float]] = {}
            for _ in range(rounds):
                for model in models:
                    for where, server in (("own", own[model]), ("shared", shared)):
                        seconds.setdefault(where + model, []).append(
                            run_together(server.url, model, *sizes)[0]
                        )
                runs = [threads.submit(run_together, shared.url, model, *sizes) for model in models]
                seconds.setdefault("at once", []).append(max(run.result()[0] for run in runs))
            median = {name: statistics.median(times) for name, times in seconds.items()}
            for model in models:
                print(f"{load}: {model} at {median['own' + model] / median['shared' + model]:.0%} of its own")
            turns = sum(median["shared" + model] for model in models)
            print(f"{load}: all at once at {turns / median['at once']:.0%} of taking turns", flush=True)


def engines(server: Server) -> list[psutil.Process]:
    return psutil.Process(server.process.pid).children()


def private_bytes(server: Server) -> int:
    """Of the engines. Mapped files do not count, since the system takes those pages back at need."""
    total = 0
    for engine in engines(server):
        with suppress(psutil.NoSuchProcess):
            total += (memory := engine.memory_info()).rss - memory.shared
    return total


async def soak(server: Server, alone: dict[str, list], budget: int, seconds: float) -> None:
    rng, deadline = random.Random(0), time.monotonic() + seconds
    counts: Counter[str] = Counter()

    async def client(session: aiohttp.ClientSession) -> None:
        while time.monotonic() < deadline:
            model, seed = rng.choice(list(alone)), rng.randrange(SEEDS)
            status, answer = await complete(session, model, seed, 16)
            if status == 503 and "killed by signal 9" in str(answer):
                counts["died with their engine"] += 1
            else:
                assert (status, answer) == alone[model][seed], f"{model}, seed {seed}: {status} {answer}"
                counts["answered as alone"] += 1

    async def kill() -> None:
        while True:
            await asyncio.sleep(rng.uniform(5, 25))
            with suppress(IndexError, psutil.NoSuchProcess):
                rng.choice(engines(server)).kill()
                counts["kills"] += 1

    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout(600)) as session:
        killer, peak = asyncio.create_task(kill()), 0
        clients = asyncio.gather(*(client(session) for _ in range(32)))
        while not clients.done():
            peak = max(peak, private_bytes(server))
            await asyncio.sleep(0.02)
        killer.cancel()
        await clients
    front_end = psutil.Process(server.process.pid).memory_info().rss
    print(dict(counts), f"{server.log.count('to make room')} swaps")
    print(f"Engines: at most {peak / 1e6:.0f} of {budget / 1e6:.0f} MB. Front end: {front_end / 1e6:.0f} MB")
    assert peak <= budget and "Traceback" not in server.log, server.log[-3000:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["speed", "soak"])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory-budget", type=int, default=2_500_000_000)
    parser.add_argument("--seconds", type=float, default=300)
    arguments = parser.parse_args()
    if arguments.check == "speed":
        speed(arguments.models, arguments.rounds)
    else:
        alone = {}
        for model in arguments.models:
            with running_server(model) as server:
                _, alone[model] = run_together(server.url, model, SEEDS, 16)
        with running_server(*arguments.models, f"--memory-budget={arguments.memory_budget}") as server:
            uvloop.run(soak(server, alone, arguments.memory_budget, arguments.seconds))
