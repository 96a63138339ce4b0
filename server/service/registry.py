"""The models that a server answers for. A request can name only these."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Literal

from prometheus_client import CollectorRegistry, ProcessCollector

from tailrace.server.messages import EngineConfig, Task
from tailrace.server.service.choice import TextSettings
from tailrace.server.service.metrics import Metrics, ModelsCollector
from tailrace.server.service.progress import OnProgress
from tailrace.server.service.service import Service
from tailrace.server.text.request import RequestError

State = Literal["unloaded", "loading", "ready", "failed"]


class ServedModel(ABC):
    names: Sequence[str]
    config: EngineConfig  # with local paths
    text_settings: TextSettings
    metrics: Metrics
    task: Task | None = None  # these two are None only while the server starts
    max_model_len: int | None = None
    memory_bytes: int = 0  # set aside for it while it is loaded; 0 where there is no budget
    expires_at: float | None = None  # when it will be unloaded, in seconds since the epoch

    @property
    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def lease(self, keep_alive: float | None = None) -> AbstractAsyncContextManager[Service]:
        """The model stays loaded inside, and if `keep_alive` is given, for that many seconds after."""


class Registry(ABC):
    def __init__(self, models: Sequence[ServedModel]):
        self.models = models  # the first is the default
        self._by_name = {name: model for model in models for name in model.names}
        self.metrics = CollectorRegistry()
        ProcessCollector(registry=self.metrics)
        self.metrics.register(ModelsCollector(models))

    def find(self, name: str | None) -> ServedModel:
        if model := self._by_name.get(name) if name else self.models[0]:
            return model
        known = ", ".join(repr(model.names[0]) for model in self.models)
        message = f"model: this server has {known}, not {str(name)[:200]!r}."
        raise RequestError(message, "model", status=404, code="model_not_found")

    @property
    @abstractmethod
    def closed(self) -> str | None:
        """Why no more work is done."""

    @abstractmethod
    async def start(self, on_progress: OnProgress | None = None) -> str:
        """Returns a description for the log, once requests are answered. Raises EngineError."""

    @abstractmethod
    def check_health(self) -> None:
        """Raises RequestError if the server should get no requests."""

    @abstractmethod
    def close(self, reason: str) -> None:
        """Fails every open request and all later ones."""

    @abstractmethod
    def stop_engines(self) -> None: ...


class SoleModel(ServedModel):
    def __init__(self, service: Service):
        self.service = service
        self.names, self.config, self.metrics = service.names, service.config, service.metrics
        self.text_settings = service.text_settings

    @property
    def state(self) -> State:
        return "failed" if self.service.closed else "ready" if self.task else "loading"

    @asynccontextmanager
    async def lease(self, keep_alive: float | None = None) -> AsyncIterator[Service]:
        yield self.service


class SoleRegistry(Registry):
    """One model, which has the machine to itself. The server ends if its engine dies."""

    def __init__(self, service: Service):
        self._service, self._model = service, SoleModel(service)
        super().__init__([self._model])

    @property
    def closed(self) -> str | None:
        return self._service.closed

    async def start(self, on_progress: OnProgress | None = None) -> str:
        await self._service.start(on_progress)
        ready = self._service.frontend.ready
        self._model.task, self._model.max_model_len = ready.task, ready.max_model_len
        return f"{ready.description}, context {ready.max_model_len}"

    def check_health(self) -> None:
        self._service.check_health()

    def close(self, reason: str) -> None:
        self._service.close(reason)

    def stop_engines(self) -> None:
        self._service.engine.close()
