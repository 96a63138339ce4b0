"""OpenAI's /v1/completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt

from tailrace.server.api.protocols.body import GenerationBody, OutputFormat, TokenLimit, max_tokens_field
from tailrace.server.api.protocols.content import Content, Many, as_inputs, join
from tailrace.server.api.protocols.reply import LOWEST_LOGPROB, ChoicesReply, StreamOptions
from tailrace.server.text import limits
from tailrace.server.text.answer import Event, Scored
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Fields, Generation, Json, RequestError, TopLogprobs

Ids = Many[StrictInt]
Prompts = Annotated[list[str | Ids], Field(max_length=limits.SEQUENCES, fail_fast=True)]


class Prediction(Fields):
    content: Content = Field(default=[])


class ChoicesBody(GenerationBody):
    """The fields that chat shares."""

    stream_options: StreamOptions = StreamOptions()
    response_format: OutputFormat | None = None
    prediction: Prediction = Prediction()
    prompt_logprobs: TopLogprobs | None = None
    n_probs: TopLogprobs = 0  # llama.cpp's way to ask for logprobs

    def choosing(self, prompts: Any, **fields: Any) -> Generation:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs: a stream cannot hold them.", "prompt_logprobs")
        fields |= {"prediction": join(self.prediction.content), "prompt_logprobs": self.prompt_logprobs}
        return self.generating(prompts, self.response_format, "response_format", **fields)


class CompletionBody(ChoicesBody):
    prompt: str | Ids | Prompts
    suffix: str = ""
    max_tokens: TokenLimit = max_tokens_field(default=16)
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    best_of: Literal[1] = 1
    unsupported: ClassVar[Json] = GenerationBody.unsupported | {"prompt_embeds": None}

    def generation(self) -> Generation:
        return self.choosing(
            as_inputs(self.prompt),
            logprobs=self.n_probs or self.logprobs,
            echo=self.echo,
            suffix=self.suffix,
            add_special_tokens=self.add_special_tokens,
        )

    def reply(self, job: Job, model: str) -> "CompletionReply":
        return CompletionReply(job, model, self.stream_options, (self.n_probs or self.logprobs) is not None)


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def whole_choice(self, index: int) -> Json:
        answer = self.job.outputs[index].answer
        choice = self._choice(index, answer.text, answer.logprobs, answer.finish)
        return choice | {"prompt_logprobs": self.prompt_scores(index)} if answer.prompt_logprobs else choice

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
