"""The Python API: the server's requests and answers, without HTTP."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from pydantic import AliasChoices, BaseModel, ValidationError
from rich.console import Console
from rich.progress import Progress

from tailrace.server.api.protocols.chat import ChatBody
from tailrace.server.api.protocols.completions import CompletionBody
from tailrace.server.api.protocols.pooling import ClassifyBody, EmbeddingsBody, PoolingBody, RerankBody
from tailrace.server.service.blocking import BlockingService
from tailrace.server.service.choice import ModelChoice
from tailrace.server.service.progress import loading_progress
from tailrace.server.text.answer import Answer
from tailrace.server.text.frontend import Job
from tailrace.server.text.pooling import Ability, abilities
from tailrace.server.text.request import Json, RequestError, refusal

AnyBody = TypeVar("AnyBody", bound=BaseModel)
Prompt = str | list[int]
Messages = list[Json]


@dataclass(frozen=True)
class Score:
    tokens: list[int]
    logprobs: list[float]  # of tokens[1:], since nothing predicts the first

    @property
    def perplexity(self) -> float:
        return math.exp(-statistics.fmean(self.logprobs))


@dataclass(frozen=True)
class Ranked:
    index: int  # among the documents
    score: float


@dataclass(frozen=True)
class Classified:
    label: str
    probabilities: dict[str, float]


class LLM:
    """A model in an engine process of its own. Threads may share it, and their requests share batches.

    `flags` are those of `tailrace serve`, and `options` the fields of the HTTP API.
    """

    def __init__(self, model: str | Path | ModelChoice, **flags: Any) -> None:
        choice = model if isinstance(model, ModelChoice) else ModelChoice.of(str(model), **flags)
        self._service = BlockingService.launch(choice)
        with loading_progress() as on_progress:
            self._service.load(on_progress)
        if self._service.frontend.ready.task != "generate":
            self._service.pooler.limited = False

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[Answer]:
        """Continues one prompt or many. Each gives `n` answers, in order."""
        many = [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)) else prompts
        return list(self._run(self._prepare(CompletionBody, prompt=prompt, **options) for prompt in many))

    def chat(self, conversations: Messages | Sequence[Messages], **options: Any) -> list[Answer]:
        """Answers one conversation or many. Each gives `n` answers, in order."""
        many = [conversations] if _is_conversation(conversations) else conversations
        return list(self._run(self._prepare(ChatBody, messages=messages, **options) for messages in many))

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Iterator[str]:
        """Yields the text of one answer as it comes. Closing the iterator stops the work."""
        body, field = (ChatBody, "messages") if _is_conversation(prompt) else (CompletionBody, "prompt")
        job = self._prepare(body, stream=True, **{field: prompt}, **options)
        if len(job.outputs) > 1:
            raise RequestError("stream gives one answer; use generate or chat for several.")
        return (event.text for event in self._service.iterate(job) if event.text)

    def score(self, text: Prompt, context: int | None = None, stride: int | None = None) -> Score:
        """The logprob of each token. Over a longer text, a window of `context` tokens slides by `stride`."""
        frontend = self._service.frontend
        tokens = frontend.tokenizer.encode(text, add_special_tokens=True) if isinstance(text, str) else text
        if len(tokens) < 2:
            raise RequestError(f"Scoring needs at least two tokens, and this text has {len(tokens)}.")
        bos = tokens[:1] if tokens[0] == frontend.tokenizer.bos else []  # starts every window
        context = frontend.ready.max_model_len if context is None else context
        stride = context // 2 if stride is None else stride
        if not 0 < stride < context:
            raise RequestError(f"The stride must be from 1 to {context - 1}, one less than the context.")
        ends = [*range(context, len(tokens), stride), len(tokens)]
        windows = (bos + tokens[max(end - context, 0) + len(bos) : end] for end in ends)
        jobs = (
            self._prepare(CompletionBody, prompt=one, echo=True, logprobs=0, max_tokens=0) for one in windows
        )
        logprobs: list[float] = []
        for end, answer in zip(ends, self._run(jobs), strict=True):
            fresh = end - 1 - len(logprobs)
            logprobs += [scored.logprob or 0.0 for scored in answer.logprobs[-fresh:]]
        return Score(tokens, logprobs)

    def embed(self, texts: Prompt | Sequence[Prompt], **options: Any) -> np.ndarray:
        """float32 [texts, dimensions], for one text or many."""
        self._check_ability("embed")
        if not isinstance(texts, str) and len(texts) == 0:
            size = options.get("dimensions") or self._service.frontend.ready.output_size
            return np.empty((0, size), np.float32)
        body = _validate(EmbeddingsBody, input=texts, **options)
        return self._service.pooler.shorten(self._pool(body), body.dimensions)

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> list[Ranked]:
        """The most relevant first."""
        self._check_ability("rerank")
        if len(documents) == 0:
            return []
        body = _validate(RerankBody, query=query, documents=documents, **options)
        results = body.results(self._service.pooler, self._pool(body))["results"]
        return [Ranked(result["index"], result["relevance_score"]) for result in results]

    def classify(self, texts: Prompt | Sequence[Prompt], **options: Any) -> list[Classified]:
        """One text or many."""
        self._check_ability("classify")
        if not isinstance(texts, str) and len(texts) == 0:
            return []
        body = _validate(ClassifyBody, input=texts, **options)
        results = body.results(self._service.pooler, self._pool(body))
        return [
            Classified(result["label"], dict(zip(results["labels"], result["probs"], strict=True)))
            for result in results["data"]
        ]

    def close(self) -> None:
        self._service.close("This LLM has been closed.")
        self._service.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _check_ability(self, ability: Ability) -> None:
        if ability not in (able := abilities(self._service.frontend.ready)):
            raise RequestError(f"This model cannot {ability}. It can {' and '.join(able)}.")

    def _prepare(self, body: type[CompletionBody | ChatBody], **fields: Any) -> Job:
        self._check_ability("generate")
        if fields.get("max_tokens", 0) is None:  # over HTTP, null would be the default
            fields["max_tokens"] = -1
        checked, service = _validate(body, **fields), self._service
        if service.adapters and checked.model and checked.model not in service.names:
            raise RequestError(f"model: must be one of {', '.join(service.names)}.", "model")
        adapter = service.adapters.get(checked.model or "", 0)
        return service.frontend.prepare(replace(checked.generation(), adapter=adapter))

    def _pool(self, body: PoolingBody) -> np.ndarray:
        return self._service.pool(body.request(self._service.pooler, tenant=0))

    def _run(self, jobs: Iterable[Job]) -> Iterator[Answer]:
        waiting = deque(jobs)  # all are checked before any starts
        console = Console(stderr=True)
        hidden = len(waiting) < 2 or not (console.is_terminal or console.is_jupyter)
        try:
            for job in waiting:
                self._service.submit(job)
            with Progress(console=console, disable=hidden, refresh_per_second=2) as progress:
                for _ in progress.track(range(len(waiting)), description="Running"):
                    self._service.wait(waiting[0])
                    yield from waiting.popleft().answers
        finally:
            for job in waiting:
                self._service.release(job)


def _validate(body: type[AnyBody], **fields: Any) -> AnyBody:
    aliases = (field.validation_alias for field in body.model_fields.values())
    known = [name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices]
    if unknown := [name for name in fields if name not in body.model_fields and name not in known]:
        raise TypeError(f"Unknown options: {', '.join(sorted(unknown))}.")  # which HTTP would tolerate
    try:
        return body.model_validate(fields)
    except ValidationError as error:
        raise refusal(error.errors()) from None


def _is_conversation(prompt: Sequence[object]) -> bool:
    return bool(prompt) and isinstance(prompt[0], dict)
