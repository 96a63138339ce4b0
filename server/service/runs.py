"""A request while the engine has it, and what the log says of it afterwards."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from tailrace.server.messages import PoolRequest
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Json, RequestError


@dataclass(slots=True)
class JobRun:
    job: Job
    open: int  # sequences
    unread: int = 0  # tokens
    first_token_at: float = 0.0
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def facts(self, arrived: float) -> Json:
        usage = self.job.usage
        facts: Json = {
            "prompt_tokens": usage.prompt,
            "cached_tokens": usage.cached,
            "output_tokens": usage.output,
        }
        if self.first_token_at:
            facts["first_token_seconds"] = round(self.first_token_at - arrived, 3)
        if self.job.error:  # a stream has had its status by then
            facts["error"] = str(self.job.error)
        return facts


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

    def facts(self, arrived: float) -> Json:
        return {"prompt_tokens": len(self.request.tokens), "texts": len(self.request.lengths)}


@dataclass(slots=True)
class Account:
    """Joins a request's run to its log line and to its key's memory, through all the layers between."""

    run: JobRun | PoolRun | None = None
    hold_bytes: Callable[[int], None] = lambda count: None  # until the reply is sent; may raise RequestError


current_account: ContextVar[Account] = ContextVar("account")
