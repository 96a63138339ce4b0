"""Several models in one budget, over scripted engines."""

import asyncio
import random
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import pytest

from tailrace.server.messages import CoreShare, EngineConfig, EngineError, Needs
from tailrace.server.service import on_demand
from tailrace.server.service.choice import Listed, TextSettings
from tailrace.server.service.shares import divide, least_bytes, place
from tailrace.server.text.request import Generation, Options, RequestError
from tests.api.scripted import ScriptedEngine

GIB = 1 << 30


def needs(fixed, draft=0, context=0):
    return Needs("generate", 2048, "cpu", 100 * GIB, fixed, draft, context // 2, context)


class Machine:
    """A registry whose models are named a, b, c..., and the engines that it has started."""

    def __init__(self, folder, monkeypatch, sizes, budget):
        self.running, self.started, self.peak, self.mishaps = {}, [], 0, []
        self.sizes = dict(zip("abcdef", sizes, strict=False))
        configs = {name: EngineConfig(str(folder), hf_overrides={"name": name}) for name in self.sizes}
        listed = [Listed([name], config, TextSettings()) for name, config in configs.items()]
        monkeypatch.setattr(
            on_demand, "EngineHandle", lambda config: Engine(self, config.hf_overrides["name"])
        )
        monkeypatch.setattr(on_demand, "TEND_SECONDS", 0.01)
        monkeypatch.setattr(on_demand, "collect_garbage", lambda: None)
        self.registry = on_demand.OnDemandRegistry(*place(listed, list(map(needs, sizes)), budget))

    def states(self):
        return "".join(model.state[0] for model in self.registry.models)

    async def ask(self, name, keep_alive=None):
        async with self.registry.find(name).lease(keep_alive) as service:
            job = await service.prepare(lambda: Generation(Options(), ["a"]))
            await service.finish(job)
            return job.answers[0].text

    def run(self, scenario):
        async def main():
            try:
                await self.registry.start()
                await asyncio.wait_for(scenario(), 120)
            finally:
                self.registry.close("Over.")
                self.registry.stop_engines()

        asyncio.run(main())


class Engine(ScriptedEngine):
    was_killed = False

    def __init__(self, machine, name):
        super().__init__()
        self.machine, self.name, self.sharers = machine, name, 1
        self.warm.set()
        assert name not in machine.running
        machine.running[name] = self
        machine.started.append(name)
        machine.peak = max(machine.peak, sum(machine.sizes[name] for name in list(machine.running)))

    def wait_ready(self, on_progress):
        if self.machine.mishaps:
            self.was_killed = self.machine.mishaps.pop() == "killed"
            raise EngineError("It went wrong.")
        return super().wait_ready(on_progress)

    def send(self, message):
        if isinstance(message, CoreShare):
            self.sharers = message.engines
        else:
            super().send(message)

    def close(self):
        time.sleep(0.005)  # its memory is not free at once
        self.machine.running.pop(self.name, None)


@pytest.fixture
def machine(folder, monkeypatch):
    return lambda *sizes, budget: Machine(folder, monkeypatch, sizes, budget)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_the_idle_model_used_longest_ago_makes_room(machine):
    one = machine(4, 4, 1, 4, budget=9)

    async def scenario():
        assert one.states() == "rrru"
        for name in "cba":
            await one.ask(name)
        assert await one.ask("d") == " red fox"
        assert one.states() == "rurr"  # c is older, but would not have been enough
        await one.ask(None, keep_alive=0)
        await until(lambda: one.states() == "uurr")

    one.run(scenario)


def test_a_busy_model_finishes_first_and_nobody_waits_for_ever(machine):
    one = machine(4, 4, budget=5)

    async def scenario():
        async with one.registry.find("a").lease():
            other = asyncio.create_task(one.ask("b"))
            await until(lambda: one.registry.find("a").leaving)
            late = asyncio.create_task(one.ask("a"))
            await asyncio.sleep(0.05)
            assert one.states() == "ru" and not other.done() and not late.done()
        assert await other == await late == " red fox"
        assert one.started == list("aba")

    one.run(scenario)


def test_a_dead_engine_fails_only_its_own_requests_and_starts_again(machine):
    one = machine(1, 1, budget=2)

    async def scenario():
        one.running["a"].say("", ending=None)
        doomed = asyncio.create_task(one.ask("a"))
        await until(lambda: one.running["a"].requests)
        one.mishaps.append("killed")  # and once more while it loads
        one.running["a"].die()
        with pytest.raises(RequestError, match="died"):
            await doomed
        one.registry.check_health()
        assert await one.ask("b") == " red fox"
        await until(lambda: one.states() == "rr")
        assert one.started == list("abaa")

    one.run(scenario)


def test_a_load_that_fails_tells_its_requests_and_is_tried_again(machine):
    one = machine(1, 1, budget=1)

    async def scenario():
        one.mishaps.append("broken")
        with pytest.raises(RequestError, match="Cannot load b: It went wrong"):
            await one.ask("b")
        assert one.states() == "uf" and not one.running
        assert await one.ask("b") == " red fox"
        with pytest.raises(RequestError, match="this server has 'a', 'b', not '/etc'"):
            await one.ask("/etc")

    one.run(scenario)


def test_busy_engines_are_told_to_share_the_cores(machine):
    one = machine(1, 1, 1, budget=3)

    async def scenario():
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(one.registry.find("a").lease())
            async with one.registry.find("b").lease():
                assert [one.running[name].sharers for name in "abc"] == [2, 2, 1]
            assert one.running["a"].sharers == 1
        await one.ask("b")
        assert one.running["b"].sharers == 1

    one.run(scenario)


@pytest.mark.parametrize("seed", range(3))
def test_swaps_lose_no_request_and_keep_the_budget(machine, seed):
    one, rng = machine(5, 4, 3, 1, budget=8), random.Random(seed)

    async def client():
        for _ in range(12):
            asking = one.ask(rng.choice("abcd"), rng.choice([None, None, 0]))
            if rng.random() < 0.3:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asking, rng.random() / 50)
            else:
                assert await asking == " red fox"

    async def scenario():
        await asyncio.gather(*(client() for _ in range(8)))
        assert one.peak <= 8 and len(one.started) > 8
        assert not any(model.users or model.waiting for model in one.registry.models)

    one.run(scenario)


def test_shares_stay_within_the_budget_and_use_it_if_all_fit():
    rng = random.Random(0)
    for _ in range(500):
        sizes = [[rng.randrange(GIB) * rng.randrange(low, 3) for low in (1, 0, 0)] for _ in range(4)]
        models = [needs(*size) for size in sizes]
        budget = max(map(least_bytes, models)) + rng.randrange(8 * GIB)
        totals = [share.total for share in divide(models, budget)]
        assert all(least_bytes(model) <= total <= budget for model, total in zip(models, totals, strict=True))
        if sum(map(least_bytes, models)) <= budget:
            assert sum(totals) <= budget
            assert sum(totals) > 0.99 * budget or not any(model.context_bytes for model in models)


def test_each_engine_is_held_to_its_share():
    config = EngineConfig("m", max_model_len=8000)
    listed = [
        Listed([name], one, TextSettings())
        for name, one in [("a", config), ("b", replace(config, kv_cache_memory_bytes=7))]
    ]
    (first, second), budgets = place(listed, [needs(100, 10, 50), needs(100, 900, 50)], 1000)
    assert budgets == {"cpu": 1000} and first.config.max_model_len == 2048
    assert (first.config.kv_cache_memory_bytes, first.config.speculation) == (783, "auto")
    assert (second.config.kv_cache_memory_bytes, second.config.speculation) == (7, "ngram")
    assert (first.config.fills_kv_cache("cpu"), second.config.fills_kv_cache("cpu")) == (False, True)
    with pytest.raises(EngineError, match=r"b needs 2\.00 GiB, but the budget is 1\.00 GiB"):
        place(listed, [needs(1), needs(2 * GIB)], GIB)
