"""What the wire protocols have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import to_json

from tailrace.server.api.protocols.errors import openai_error
from tailrace.server.text.answer import Answer, Block, Event
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Constraint, Fields, Generation, Json, Options, RequestError, Tool

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextPart(Fields):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"] = "text"
    text: str


Content = Annotated[Many[TextPart], BeforeValidator(as_parts, json_schema_input_type=str | list[TextPart])]


def join(content: Iterable[TextPart]) -> str:
    return "\n".join(part.text for part in content)


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Json = Field({})
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class OutputFormat(Fields):
    """Chat nests the schema under `json_schema`; the newer protocols do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field({})
    schema_: Json | None = Field(None, alias="schema")

    def constraint(self, field: str) -> Constraint | None:
        if self.type != "json_schema":
            return Constraint(json_object=True) if self.type == "json_object" else None
        schema = self.json_schema.get("schema", self.schema_)
        if not isinstance(schema, dict):
            raise RequestError(f"{field}: json_schema needs a schema, which is an object.", field)
        return Constraint(json=schema)


class Body(Options, ABC):
    """Every protocol takes all of the sampling options."""

    model: str | None = None
    stream: bool = False
    # Known fields that would change the answer.
    unsupported: ClassVar[tuple[str, ...]] = (
        "allowed_token_ids",
        "bad_words",
        "chat_template",
        "guided_choice",
        "guided_grammar",
        "guided_json",
        "guided_regex",
        "include_stop_str_in_output",
        "prompt_logprobs",
        "truncate_prompt_tokens",
        "use_beam_search",
    )

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_unsupported(cls, given: Any, handler: Any) -> Self:
        for name in cls.unsupported:
            if isinstance(given, dict) and given.get(name):
                raise RequestError(f"{name}: this field is not supported.", name)
        return handler(given)

    def options(self, output: OutputFormat | None, output_field: str, **changes: Any) -> Options:
        """These options, with those that the protocol spells in its own way."""
        changes["structured_outputs"] = constraint = output.constraint(output_field) if output else None
        if constraint and self.structured_outputs:
            raise RequestError(f"{output_field}: cannot be combined with structured_outputs.", output_field)
        return self.model_copy(update={name: value for name, value in changes.items() if value is not None})

    @abstractmethod
    def generation(self) -> Generation: ...

    @abstractmethod
    def reply(self, job: Job, model: str) -> "Reply": ...


def frame(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data)


def named_frame(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), frame(data))


class Reply(ABC):
    """A job in one protocol's words: whole, or as server-sent events."""

    id_prefix: ClassVar[str]

    def __init__(self, job: Job, model: str):
        self.job, self.model = job, model
        self.id = self.id_prefix + secrets.token_hex(12)
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> Iterable[bytes]:
        """Sent together with the first tokens, since clients time the first chunk as the first token."""
        return ()

    @abstractmethod
    def frames(self, event: Event) -> Iterable[bytes]: ...

    def closing(self) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def failure(self, error: RequestError) -> bytes: ...


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesReply(Reply):
    """The envelope of OpenAI's completions and chat completions."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, model: str, stream_options: StreamOptions, logprobs: bool):
        super().__init__(job, model)
        self.logprobs = logprobs
        self._options = stream_options
        self._head = {"id": self.id, "object": self.chunk_object, "created": self.created, "model": model}

    @abstractmethod
    def whole_choice(self, index: int) -> Json: ...

    @abstractmethod
    def chunk_choice(self, event: Event) -> Json | None: ...

    def whole(self) -> Json:
        choices = [self.whole_choice(index) for index in range(len(self.job.outputs))]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def frames(self, event: Event) -> Iterable[bytes]:
        if choice := self.chunk_choice(event):
            chunk = {**self._head, "choices": [choice]}
            if self._options.continuous_usage_stats:
                chunk["usage"] = self._usage(event)
            yield frame(chunk)

    def closing(self) -> Iterable[bytes]:
        if self._options.include_usage:
            yield frame(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def failure(self, error: RequestError) -> bytes:
        return frame(openai_error(error))

    def _usage(self, event: Event | None = None) -> Json:
        """Of the whole job, or of one choice up to `event`."""
        if event:
            prompt, output = len(self.job.outputs[event.choice].request.prompt), event.generated
            return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        usage = self.job.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


class BlocksReply(Reply):
    """A protocol that streams one answer as blocks, each opened, filled and closed in turn."""

    _open: Block | None = None

    @abstractmethod
    def open_block(self, block: Block) -> Iterable[bytes]: ...

    @abstractmethod
    def fill_block(self, block: Block, text: str) -> Iterable[bytes]: ...

    @abstractmethod
    def close_block(self, block: Block) -> Iterable[bytes]: ...

    @property
    def answer(self) -> Answer:
        return self.job.outputs[0].answer

    def frames(self, event: Event) -> Iterable[bytes]:
        for block, text, opens in event.parts:
            if opens:
                if self._open:
                    yield from self.close_block(self._open)
                self._open = block
                yield from self.open_block(block)
            if text:
                yield from self.fill_block(block, text)
        if event.finish and self._open:
            yield from self.close_block(self._open)
