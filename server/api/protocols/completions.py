"""OpenAI's /v1/completions."""

from typing import Annotated, Literal

from pydantic import Field, StrictInt

from tailrace.server.api.protocols.common import (
    LOWEST_LOGPROB,
    Body,
    ChoicesReply,
    Content,
    Many,
    OutputFormat,
    StreamOptions,
    join,
)
from tailrace.server.text import limits
from tailrace.server.text.answer import Event, Scored
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Fields, Generation, Json, TopLogprobs

Ids = Many[StrictInt]
Batch = Annotated[list[str | Ids], Field(max_length=limits.SEQUENCES, fail_fast=True)]


class Prediction(Fields):
    content: Content = Field(default=[])


class ChoicesBody(Body):
    """The fields that chat shares."""

    stream_options: StreamOptions = StreamOptions()
    response_format: OutputFormat | None = None
    prediction: Prediction = Prediction()

    @property
    def constraint_field(self) -> str:
        return "structured_outputs" if self.structured_outputs else "response_format"


class CompletionBody(ChoicesBody):
    prompt: str | Ids | Batch
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    best_of: Literal[1] = 1
    unsupported = ("suffix", "prompt_embeds", *Body.unsupported)

    def generation(self) -> Generation:
        prompts: list = [self.prompt]
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            prompts = self.prompt
        return Generation(
            self.options(self.response_format, "response_format"),
            prompts,
            logprobs=self.logprobs,
            echo=self.echo,
            stream=self.stream,
            prediction=join(self.prediction.content),
            add_special_tokens=self.add_special_tokens,
            constraint_field=self.constraint_field,
        )

    def reply(self, job: Job, model: str) -> "CompletionReply":
        return CompletionReply(job, model, self.stream_options, self.logprobs is not None)


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def whole_choice(self, index: int) -> Json:
        answer = self.job.outputs[index].answer
        return self._choice(index, answer.text, answer.logprobs, answer.finish)

    def chunk_choice(self, event: Event) -> Json:
        return self._choice(event.choice, event.text, event.logprobs, event.finish)

    def _choice(self, index: int, text: str, scored: list[Scored], finish: str | None) -> Json:
        logprobs = self._logprobs(scored) if self.logprobs else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, scored: list[Scored]) -> Json:
        label = self.job.tokenizer.label

        def alternatives(entry: Scored) -> dict[str, float] | None:
            if entry.logprob is None:
                return None
            top: dict[str, float] = {}
            for token, logprob in (*entry.top, (entry.token, entry.logprob)):
                top.setdefault(label(token), max(logprob, LOWEST_LOGPROB))  # two tokens can read alike
            return top

        return {
            "tokens": [label(entry.token) for entry in scored],
            "token_logprobs": [entry.logprob and max(entry.logprob, LOWEST_LOGPROB) for entry in scored],
            "top_logprobs": [alternatives(entry) for entry in scored],
            "text_offset": [entry.offset for entry in scored],
        }
