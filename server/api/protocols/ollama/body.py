"""Requests to Ollama's /api/chat, /api/generate, /api/embed and /api/embeddings."""

import math
import re
import time
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator
from pydantic_core import to_json

from tailrace.server.api.protocols.body import GenerationBody, OutputFormat, TokenLimit, max_tokens_field
from tailrace.server.api.protocols.content import Many, Message, as_inputs, refuse_media
from tailrace.server.api.protocols.ollama.reply import ChatLines, GenerateLines, framing, head, nanoseconds
from tailrace.server.api.protocols.pooling import EmbeddingsBody
from tailrace.server.api.protocols.responses.store import ResponseStore
from tailrace.server.api.protocols.tools import ToolFields
from tailrace.server.messages import PoolRequest
from tailrace.server.text import limits
from tailrace.server.text.frontend import Frontend, Job
from tailrace.server.text.pooling import Pooler, unit_length
from tailrace.server.text.request import Conversation, Fields, Generation, Json, RequestError, TopLogprobs

EMPTY_MESSAGE, EMPTY_RESPONSE = {"message": {"role": "assistant", "content": ""}}, {"response": ""}
UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
DURATION_PART = rf"(\d{{1,18}}(?:\.\d{{1,18}})?)({'|'.join(UNITS)})"


def as_seconds(given: Any) -> Any:
    """Go's durations, such as "1h30m"."""
    if isinstance(given, str) and len(given) < 100 and re.fullmatch(rf"-?(?:{DURATION_PART})+", given):
        seconds = sum(float(count) * UNITS[unit] for count, unit in re.findall(DURATION_PART, given))
        return -seconds if given.startswith("-") else seconds
    return given


class OllamaFields(Fields):
    """A request with nothing to work on only loads its model, or with a `keep_alive` of 0 unloads it."""

    keep_alive: Annotated[float, BeforeValidator(as_seconds)] | None = None
    _arrived: float = PrivateAttr(default_factory=time.monotonic)

    @field_validator("keep_alive")
    @classmethod
    def _for_ever(cls, seconds: float) -> float:
        return math.inf if seconds < 0 else seconds

    @abstractmethod
    def empty_reply(self, model: str) -> Json | None:
        """None if there is work to do."""


def as_format(given: Any) -> Any:
    if isinstance(given, dict):
        return {"type": "json_schema", "schema": given}
    if given not in ("", "json"):
        raise ValueError('give "json" or a JSON schema')
    return {"type": "json_object" if given else "text"}


class OllamaGeneration(OllamaFields, GenerationBody):
    stream: bool = True
    max_tokens: TokenLimit = max_tokens_field("num_predict")
    format: Annotated[OutputFormat, BeforeValidator(as_format, json_schema_input_type=str | Json)] | None = (
        None
    )
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    n: Literal[1] = 1

    @model_validator(mode="before")
    @classmethod
    def _lift_options(cls, given: Any) -> Any:
        """They have llama.cpp's names. Those about loading, such as `num_ctx`, are the operator's to set."""
        if not isinstance(given, dict) or (options := given.get("options")) is None:
            return given
        if not isinstance(options, dict):
            raise RequestError("options: must be an object.", "options")
        return options | given

    def conversing(self, messages: list[Json], **fields: Any) -> Conversation:
        thinking, effort = (None, self.think) if isinstance(self.think, str) else (self.think, None)
        return Conversation(messages, thinking=thinking, reasoning_effort=effort, **fields)

    def answering(self, prompts: Any, **fields: Any) -> Generation:
        logprobs = self.top_logprobs if self.logprobs else None
        return self.generating(prompts, self.format, "format", logprobs=logprobs, fit_context=True, **fields)

    def _done(self, model: str) -> Json:
        return head(model) | {"done": True, "done_reason": "unload" if self.keep_alive == 0 else "load"}


class OllamaMessage(Message):
    @model_validator(mode="before")
    @classmethod
    def _read_own_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = given | {"name": given.get("tool_name") or given.get("name")}
        if given.get("images"):
            return given | {"content": [*filter(None, [given.get("content")]), {"type": "image"}]}
        return given


class OllamaChatBody(OllamaGeneration, ToolFields):
    framing = framing(EMPTY_MESSAGE)
    messages: Many[OllamaMessage] = Field([], max_length=limits.MESSAGES)

    def empty_reply(self, model: str) -> Json | None:
        return None if self.messages else self._done(model) | EMPTY_MESSAGE

    def generation(self) -> Generation:
        messages = [plain for message in self.messages for plain in message.messages()]
        prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        conversation = self.conversing(messages, continue_final_message=prefilled, **self.tool_use())
        return self.answering(conversation, prompt_field="messages")

    def reply(self, job: Job, model: str) -> ChatLines:
        return ChatLines(job, model, self._arrived)


class Context(Fields):
    """A reply's `context` is this, as the bytes of its JSON, so the next turn can go through the template."""

    messages: Many[Message] = Field(max_length=limits.MESSAGES)


class OllamaGenerateBody(OllamaGeneration):
    framing = framing(EMPTY_RESPONSE)
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: Many[Annotated[int, Field(ge=0)]] = Field([])
    images: Annotated[list, BeforeValidator(lambda images: images and refuse_media("image"))] = Field([])
    unsupported: ClassVar[Json] = GenerationBody.unsupported | {"template": None}
    _messages: list[Json] = PrivateAttr(default_factory=list)

    def empty_reply(self, model: str) -> Json | None:
        return None if self.prompt or self.suffix else self._done(model) | EMPTY_RESPONSE

    def attach(self, frontend: Frontend, store: ResponseStore) -> None:
        self.raw |= frontend.template is None

    def generation(self) -> Generation:
        if self.raw or self.suffix:
            return self.answering([self.prompt], suffix=self.suffix)
        self._messages = [*self._earlier(), {"role": "user", "content": self.prompt}]
        if self.system:
            later = [message for message in self._messages if message["role"] != "system"]
            self._messages = [{"role": "system", "content": self.system}, *later]
        return self.answering(self.conversing(self._messages))

    def reply(self, job: Job, model: str) -> GenerateLines:
        def context(text: str) -> Json:
            messages = [*self._messages, {"role": "assistant", "content": text}]
            return {"context": list(to_json({"messages": messages}))} if self._messages else {}

        return GenerateLines(job, model, self._arrived, context)

    def _earlier(self) -> list[Json]:
        try:
            messages = Context.model_validate_json(bytes(self.context)).messages if self.context else []
        except ValueError:
            raise RequestError(
                "context: it must be that of one of this server's replies.", "context"
            ) from None
        return [plain for message in messages for plain in message.messages()]


class OllamaEmbedBody(OllamaFields, EmbeddingsBody):
    """Unlike the other routes, this one truncates unless told not to, and always normalises."""

    input: Annotated[Many[str], BeforeValidator(lambda given: as_inputs(given or []))] = Field([])
    truncate: bool = True

    def empty_reply(self, model: str) -> Json | None:
        return None if self.input else {"model": model, "embeddings": []}

    def reply(self, pooler: Pooler, request: PoolRequest, vectors: np.ndarray, model: str) -> Json:
        vectors = pooler.shorten(vectors, self.dimensions)
        return {
            "model": model,
            "embeddings": map(
                np.ndarray.tolist, vectors if pooler.ready.normalized else unit_length(vectors)
            ),
            "total_duration": nanoseconds(time.monotonic() - self._arrived),
            "prompt_eval_count": len(request.tokens),
        }


class OllamaEmbeddingBody(OllamaEmbedBody):
    """The older route, for one `prompt`."""

    @model_validator(mode="before")
    @classmethod
    def _read_prompt(cls, given: Any) -> Any:
        return given | {"input": given.get("prompt")} if isinstance(given, dict) else given

    def empty_reply(self, model: str) -> Json | None:
        return None if self.input else {"embedding": []}

    def reply(self, pooler: Pooler, request: PoolRequest, vectors: np.ndarray, model: str) -> Json:
        return {"embedding": vectors[0].tolist()}
