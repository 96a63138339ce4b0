"""A generation request as every protocol and the Python API state it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from tailrace.server.text import limits

Json = dict[str, Any]
HIGH, LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# A lone surrogate, escaped or as bytes; or an emoji's first bytes alone.
HALF_CHARACTER = re.compile(
    rb"%b(?!%b)|(?<!%b)%b" % (HIGH, LOW, HIGH, LOW)
    + rb"|\xed[\xa0-\xbf][\x80-\xbf]|\xf0\x9f[\x80-\xbf]?(?![\x80-\xbf])"
)


def read_json(text: bytes) -> Any:
    """Half an emoji, left where a client cut a text short, becomes U+FFFD. Raises ValueError."""
    try:
        return from_json(text, allow_inf_nan=False)  # unlike `json`, this parser bounds nesting
    except ValueError:
        # With escaped backslashes respelled, every backslash that is left starts an escape.
        mended, count = HALF_CHARACTER.subn("\ufffd".encode(), text.replace(b"\\\\", rb"\u005c"))
        if not count:
            raise
        return from_json(mended, allow_inf_nan=False)


class RequestError(ValueError):
    """A request is refused or has failed. The message is for its sender."""

    def __init__(self, message: str, field: str | None = None, status: int = 400, code: str | None = None):
        super().__init__(message)
        self.field = field
        self.status = status
        self.code = code


class ContextOverflow(RequestError):
    """Worded as OpenAI's is, since clients match the words to shorten a conversation or change model."""

    def __init__(self, field: str, limit: int, prompt_tokens: int, answer_tokens: int | None = None):
        """Without `answer_tokens`, counting stopped early and the prompt is longer still."""
        self.limit, self.prompt_tokens = limit, prompt_tokens
        self.tokens = prompt_tokens + (answer_tokens or 0)
        count = f"{self.tokens} tokens ({prompt_tokens} in the prompt and {answer_tokens} for the answer)"
        if answer_tokens is None:
            count = f"more than {prompt_tokens} tokens"
        message = f"This model's maximum context length is {limit} tokens. However, you requested {count}."
        super().__init__(f"{field}: {message}", field, code="context_length_exceeded")


def refusal(errors: Sequence[Mapping[str, Any]]) -> RequestError:
    """Names the field of pydantic's deepest error, which is the one that got furthest into a union."""
    error = max(errors, key=lambda error: len(error["loc"]))
    if isinstance(cause := error.get("ctx", {}).get("error"), RequestError):
        return cause
    # A location also holds the labels of union members, such as "list[int]" or "NamedTool".
    steps = (str(step)[:64] for step in error["loc"] if step not in ("body", "str"))
    path = ".".join(step for step in steps if "[" not in step and not step[:1].isupper())
    message = error["msg"].removeprefix("Value error, ")[:300]
    return RequestError(f"{path or 'body'}: {message}", path or None)


class Fields(BaseModel):
    """Null means absent, and unknown fields are tolerated."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


class Constraint(Fields):
    """The form that the answer must have."""

    json_schema: Json | str | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


Stops = Annotated[
    list[Annotated[str, Field(max_length=limits.STOP_LENGTH)]],
    Field(max_length=limits.STOPS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]


class Options(Fields):
    """How to sample and when to stop. A sampling value of None takes the checkpoint's own."""

    max_tokens: Count | None = None  # None is the rest of the context
    min_tokens: Count = 0
    n: int = Field(1, ge=1, le=limits.CHOICES)
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    no_repeat_ngram_size: int | None = Field(None, ge=0, le=64)
    repeat_last_n: int = Field(-1, ge=-1, lt=2**31)  # the tokens that the penalties see; -1 is all
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=limits.TOKEN_IDS, fail_fast=True
    )
    stop: Stops = []
    stop_token_ids: TokenIds = Field([], max_length=limits.TOKEN_IDS)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    structured_outputs: Constraint | None = None
    cache_salt: str = Field("", max_length=1024)


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)
    strict: bool = False
    input_form: Constraint | None = None  # a regex or grammar for its only argument, the string `input`
    sent: Json | None = None  # the function as the client wrote it, which many templates print as it is

    def declaration(self) -> Json:
        """As chat templates take it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": self.sent or function}


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages have OpenAI's chat shape, with strings as content."""

    messages: Sequence[Json]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None  # must be called, once
    parallel_calls: bool | None = None
    thinking: bool | None = None  # None follows the effort, or else the template's own default
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # tokens
    template_variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True, slots=True)
class Generation:
    options: Options
    prompts: Sequence[str | Sequence[int]] | Conversation
    logprobs: int | None = None  # how many alternatives to report
    echo: bool = False  # the answer starts with the prompt, which is scored if logprobs are asked for
    prompt_logprobs: int | None = None  # how many alternatives to report in `Answer.prompt_logprobs`
    suffix: str = ""  # the answer fills the gap between each prompt and this
    stream: bool = False  # keep the events for a reader
    prediction: str = ""
    adapter: int = 0  # as in Request
    add_special_tokens: bool = True  # to plain prompts
    fit_context: bool = False  # max_tokens may exceed the room that is left
    # What the protocol calls these, for errors.
    prompt_field: str = "prompt"
    constraint_field: str = "structured_outputs"

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or (self.echo and self.logprobs is not None)
