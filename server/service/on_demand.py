"""Several models within one budget of memory: each loads when it is asked for, and gives way when idle.

Loads happen one at a time, in the order of asking. If no idle model can make room, busy ones finish the
requests that they have while new ones wait, so every request is served in the end.
"""

import asyncio
import gc
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from tailrace.server.engine.processes.handle import EngineHandle  # noqa: TID251
from tailrace.server.messages import CoreShare, EngineError, Stats
from tailrace.server.service.metrics import Metrics
from tailrace.server.service.progress import OnProgress, progress_log
from tailrace.server.service.registry import Registry, ServedModel, State
from tailrace.server.service.service import Service
from tailrace.server.service.shares import Placement
from tailrace.server.text.request import RequestError

LOAD_ATTEMPTS = 3  # for an engine that is killed while it loads
TEND_SECONDS = 0.5
log = logging.getLogger("tailrace")


def collect_garbage() -> None:
    """A model's tokenizer and grammar sandbox hang in cycles, which start-up may have frozen."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


class OnDemandModel(ServedModel):
    def __init__(self, placement: Placement, registry: "OnDemandRegistry"):
        self.names, self.config, self.text_settings = (
            placement.names,
            placement.config,
            placement.text_settings,
        )
        self.task, self.max_model_len = placement.needs.task, placement.needs.max_model_len
        self.device, self.memory_bytes = placement.needs.device, placement.memory_bytes
        self.metrics = Metrics(self.names[0])
        self.service: Service | None = None  # while its engine holds memory
        self.phase: State = "unloaded"
        self.leaving = False  # it takes no new requests, since another model needs its memory
        self.waiting: list[asyncio.Future[Service]] = []
        self.queued = False  # for loading
        self.users = 0
        self.last_used = 0.0
        self.sharers = 1  # as its engine was last told
        self._registry = registry

    @property
    def state(self) -> State:
        return "failed" if self.phase == "ready" and self.service and self.service.closed else self.phase

    @asynccontextmanager
    async def lease(self, keep_alive: float | None = None) -> AsyncIterator[Service]:
        if self.service and self.state == "ready" and not self.leaving:
            service = self.service
            self.users += 1
        else:
            service = await self._wait_for_load()
        self.expires_at = None
        self._registry.share_cores()
        try:
            yield service
        finally:
            if keep_alive is not None and math.isfinite(keep_alive):
                self.expires_at = time.time() + keep_alive
            self._release()

    async def load(self) -> None:
        async with self.lease():
            pass

    def admit_waiting(self, outcome: Service | RequestError) -> None:
        """They count as users at once, or the next load could take the model from them."""
        for turn in self.waiting:
            if turn.cancelled():
                continue
            if isinstance(outcome, Service):
                self.users += 1
                turn.set_result(outcome)
            else:
                turn.set_exception(outcome)
        self.waiting.clear()

    async def _wait_for_load(self) -> Service:
        self._registry.request_load(self)
        self.waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and not turn.exception():
                self._release()
            raise
        finally:
            if turn in self.waiting:
                self.waiting.remove(turn)

    def _release(self) -> None:
        self.users -= 1
        self.last_used = time.monotonic()
        if not self.users:
            self._registry.share_cores()
            self._registry.changed.set()


class OnDemandRegistry(Registry):
    models: Sequence[OnDemandModel]

    def __init__(
        self,
        placements: Sequence[Placement],
        budgets: dict[str, int],
    ):
        """`budgets` has the bytes of each kind of device."""
        super().__init__([OnDemandModel(placement, self) for placement in placements])
        self.changed = asyncio.Event()  # a model has become idle, or has freed its memory
        self._budgets = budgets
        self._loading = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed: str | None = None
        self._started = False

    @property
    def closed(self) -> str | None:
        return self._closed

    async def start(self, on_progress: OnProgress | None = None) -> str:
        """Loads those that fit, in the order of the list."""
        self._spawn(self._tend())
        for model in self.models:
            if self._shortfall(model) <= 0 and not model.queued:
                try:
                    await model.load()
                except RequestError as error:
                    raise EngineError(str(error)) from error
        for place, model in enumerate(self.models):
            model.last_used = -place  # the default is the last to give way
        self._started = True
        loaded = sum(model.state == "ready" for model in self.models)
        return f"{loaded} loaded, within {sum(self._budgets.values()) / 2**30:.1f} GiB"

    def check_health(self) -> None:
        """One model's failure is in its state: the others still deserve their requests."""
        if self._closed or not self._started:
            raise RequestError(self._closed or "The models are still loading.", status=503)

    def close(self, reason: str) -> None:
        self._closed = self._closed or reason
        for task in self._tasks:
            task.cancel()
        for model in self.models:
            model.admit_waiting(RequestError(reason, status=503))
            if model.service:
                model.service.close(reason)

    def stop_engines(self) -> None:
        for model in self.models:
            if model.service:
                model.service.engine.close()

    def request_load(self, model: OnDemandModel) -> None:
        if self._closed:
            raise RequestError(self._closed, status=503)
        if not model.queued:
            model.queued = True
            self._spawn(self._load_in_turn(model))

    def share_cores(self) -> None:
        """Threads that outnumber the cores would spin, each waiting for one that is not running."""
        busy = [model for model in self.models if model.users and model.device == "cpu"]
        for model in busy:
            if model.service and model.sharers != len(busy):
                model.sharers = len(busy)
                model.service.engine.send(CoreShare(len(busy)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _load_in_turn(self, model: OnDemandModel) -> None:
        async with self._loading:
            try:
                if model.waiting:  # unless they have left, or others made the room and it could stay
                    await self._make_room(model)
                    model.admit_waiting(await self._load(model))
            except Exception as error:
                model.phase = "failed"
                failure = RequestError(f"Cannot load {model.names[0]}: {error}", status=503)
                if self._started:
                    log.error("%s", failure, exc_info=not isinstance(error, EngineError))
                model.admit_waiting(failure)
            finally:
                model.queued = False

    async def _load(self, model: OnDemandModel, attempts: int = LOAD_ATTEMPTS) -> Service:
        name, started = model.names[0], time.monotonic()
        log.info("Loading %s into %.2f GiB", name, model.memory_bytes / 2**30)
        engine = EngineHandle(model.config)
        service = model.service = Service(
            engine, model.config, model.names, model.text_settings, model.metrics
        )
        model.phase, model.sharers, model.expires_at = "loading", 1, None
        try:
            with progress_log() as on_progress:
                await service.start(on_progress)
        except Exception:
            was_killed = engine.was_killed
            await self._stop_engine(model)
            if was_killed and attempts > 1:
                return await self._load(model, attempts - 1)
            raise
        ready = service.frontend.ready
        model.phase, model.max_model_len, model.last_used = "ready", ready.max_model_len, time.monotonic()
        seconds = model.last_used - started
        log.info(
            "Loaded %s in %.1f s (%s, context %d)", name, seconds, ready.description, ready.max_model_len
        )
        return service

    def _shortfall(self, model: OnDemandModel) -> int:
        held = sum(
            other.memory_bytes for other in self.models if other.service and other.device == model.device
        )
        return held + model.memory_bytes - self._budgets[model.device]

    async def _make_room(self, model: OnDemandModel) -> None:
        while model.service or self._shortfall(model) > 0:
            self.changed.clear()
            self._mark_leaving(victims := self._victims(model))
            for other in victims:
                if other.state == "ready" and not other.users:
                    self._unload(other, f"to make room for {model.names[0]}")
            await self.changed.wait()
        self._mark_leaving([])

    def _mark_leaving(self, victims: Sequence[OnDemandModel]) -> None:
        for model in self.models:
            model.leaving = model in victims
            if model.service and model.state == "ready" and not model.leaving:
                model.admit_waiting(model.service)

    def _victims(self, model: OnDemandModel) -> list[OnDemandModel]:
        """Those that are gone or going come first, then the idle, each by how long ago it was used."""
        holders = [other for other in self.models if other.service and other.device == model.device]
        holders.sort(
            key=lambda other: (other.state == "ready", other.users > 0, not other.leaving, other.last_used)
        )
        victims, missing = [], self._shortfall(model)
        for other in holders:
            if missing > 0:
                victims.append(other)
                missing -= other.memory_bytes
        for other in victims[::-1]:  # a small one need not go if a larger one has to
            if missing + other.memory_bytes <= 0:
                victims.remove(other)
                missing += other.memory_bytes
        return victims

    def _unload(self, model: OnDemandModel, why: str) -> None:
        log.info("Unloading %s %s", model.names[0], why)
        model.phase, model.expires_at = "unloaded", None
        self._spawn(self._stop_engine(model))

    async def _stop_engine(self, model: OnDemandModel) -> None:
        assert model.service
        model.service.close("The model was unloaded.")
        await asyncio.to_thread(model.service.engine.close)
        model.service, model.metrics.stats = None, Stats()
        collect_garbage()
        self.changed.set()

    async def _tend(self) -> None:
        """Restarts the engines that have died or stalled, and unloads those whose time is up."""
        while True:
            await asyncio.sleep(TEND_SECONDS)
            for model in self.models:
                if not model.service or model.phase != "ready":
                    continue
                try:
                    model.service.check_health()
                except RequestError as error:
                    log.error("%s: %s", model.names[0], error)
                    model.service.close(str(error))
                    model.phase = "failed"
                    self._spawn(self._restart(model))
                else:
                    if not model.users and model.expires_at and model.expires_at <= time.time():
                        self._unload(model, "after its keep_alive")

    async def _restart(self, model: OnDemandModel) -> None:
        """Unasked, it takes no other model's place."""
        await self._stop_engine(model)
        if not self._loading.locked():
            with suppress(RequestError):  # which has been logged
                await model.load()
