"""The Python API: the server's requests and answers, without HTTP."""

import math
import statistics
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from rich.console import Console
from rich.progress import Progress

from tailrace.server.api.protocols.chat import ChatBody
from tailrace.server.api.protocols.common import Body
from tailrace.server.api.protocols.completions import CompletionBody
from tailrace.server.cli.options import ModelChoice, loading_progress
from tailrace.server.engine.processes.handle import EngineHandle
from tailrace.server.messages import EngineConfig
from tailrace.server.service.service import Service
from tailrace.server.text.answer import Answer
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Json, RequestError, refusal

Prompt = str | list[int]
Messages = list[Json]


@dataclass(frozen=True)
class Score:
    tokens: list[int]
    logprobs: list[float]  # of tokens[1:], since nothing predicts the first

    @property
    def perplexity(self) -> float:
        return math.exp(-statistics.fmean(self.logprobs))


def create_service(choice: ModelChoice, names: Sequence[str] = ()) -> Service:
    """Starts an engine that lives no longer than the service, which has yet to be loaded."""
    template, config = choice.chat_template, choice.download()
    service = Service(EngineHandle(config), config, names or [choice.model], template)
    weakref.finalize(service, service.engine.close)
    return service


class LLM:
    """A model in an engine process of its own. Threads may share it, and their requests share batches.

    `engine` takes the flags of `tailrace serve`, and `options` the fields of the HTTP API.
    """

    def __init__(
        self,
        model: str | Path | ModelChoice,
        *,
        revision: str | None = None,
        chat_template: str | None = None,
        **engine: Any,
    ) -> None:
        if not isinstance(model, ModelChoice):
            model = ModelChoice(EngineConfig(str(model), **engine), revision, chat_template)
        self._service = create_service(model)
        with loading_progress() as on_progress:
            self._service.load(on_progress)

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

    def close(self) -> None:
        self._service.close("This LLM has been closed.")
        self._service.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _prepare(self, body: type[Body], **fields: Any) -> Job:
        if unknown := fields.keys() - body.model_fields.keys():  # HTTP tolerates them; here they are typos
            raise TypeError(f"Unknown options: {', '.join(sorted(unknown))}.")
        try:
            return self._service.frontend.prepare(body.model_validate(fields).generation())
        except ValidationError as error:
            raise refusal(error.errors()) from None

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


def _is_conversation(prompt: Sequence[object]) -> bool:
    return bool(prompt) and isinstance(prompt[0], dict)
