"""A request while the engine has it, and what the log says of it afterwards."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from tailrace.server.messages import PoolRequest
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import RequestError


@dataclass(slots=True)
class JobRun:
    job: Job
    open: int  # sequences
    unread: int = 0  # tokens
    first_token_at: float = 0.0
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def error(self) -> RequestError | None:
        return self.job.error

    def token_counts(self) -> dict[str, int]:
        usage = self.job.usage
        return {"prompt_tokens": usage.prompt, "cached_tokens": usage.cached, "output_tokens": usage.output}


@dataclass(slots=True)
class PoolRun:
    request: PoolRequest
    arrived: float
    vectors: np.ndarray | None = None
    error: RequestError | None = None
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def result(self) -> np.ndarray:
        if self.error:
            raise self.error
        assert self.vectors is not None
        return self.vectors

    def token_counts(self) -> dict[str, int]:
        return {"prompt_tokens": len(self.request.tokens), "texts": len(self.request.lengths)}


@dataclass(slots=True)
class Trace:
    """Lets whoever logs a request see its run, through all the layers between."""

    run: JobRun | PoolRun | None = None


current_trace: ContextVar[Trace] = ContextVar("trace")
