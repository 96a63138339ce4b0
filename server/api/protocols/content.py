"""Messages and their parts, in any provider's form.

A conversation moves between providers, and its user cannot edit what tools returned or models said. So those
are always made into text, and only what the user attached is refused.
"""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag, model_validator

from tailrace.server.text.request import Fields, Json

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
MEDIA_TYPES = {
    "image": ("image", "image_url", "input_image", "output_image", "computer_screenshot"),
    "audio clip": ("audio", "audio_url", "input_audio"),
    "video": ("video", "video_url", "input_video"),
    "file": ("file", "input_file", "document", "container_upload", "media"),
}
MEDIA = {kind: medium for medium, kinds in MEDIA_TYPES.items() for kind in kinds}
OPAQUE_KEYS = ("encrypted_content", "encrypted_index", "encrypted_stdout", "blob", "cache_control")
ROLES = {"function": "tool", "ipython": "tool", "model": "assistant"}


def type_of(given: Any) -> str:
    kind = given.get("type") if isinstance(given, dict) else None
    return kind if isinstance(kind, str) else ""


def text_in(part: Any) -> str | None:
    """None unless the part is text, under whatever name."""
    match part:
        case str():
            return part
        case {"text": str(text)} if type_of(part) in ("", *TEXT_TYPES):
            return text
        case {"type": "refusal", "refusal": str(text)} | {"type": "compaction", "content": str(text)}:
            return text
        case {"type": "tool_addition" | "tool_removal"}:  # agents write these into the history themselves
            return json.dumps(legible(part), ensure_ascii=False)
        case (
            {"type": "document", "source": {"type": "text", "data": body}}
            | {"type": "document", "source": {"type": "content", "content": body}}
            | {"type": "search_result", "content": body}
        ):
            headings = (part.get(key) for key in ("title", "source", "context"))
            return "\n".join([*(heading for heading in headings if isinstance(heading, str)), as_text(body)])
    return None


def legible(value: Any) -> Any:
    """The same JSON, with a note for each picture, and without what only its provider can read."""
    if isinstance(value, list):
        return list(map(legible, value))
    if not isinstance(value, dict):
        return value
    # A text document stays JSON here: written out and then quoted, each level of nesting would double it.
    if (medium := MEDIA.get(type_of(value))) and type_of(value.get("source")) not in ("text", "content"):
        return f"[{medium} omitted: this model reads only text]"
    return {key: legible(inner) for key, inner in value.items() if key not in OPAQUE_KEYS}


def as_text(output: Any) -> str:
    """Never fails: what is neither text nor a picture is shown as JSON."""

    def line(part: Any) -> str:
        shown = legible(part) if (text := text_in(part)) is None else text
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)

    return "\n".join(map(line, output if isinstance(output, list) else [output]))


def as_parts(content: Any) -> Any:
    return [content] if isinstance(content, str | dict) else content


def as_inputs(given: Any) -> Any:
    """One text or list of token ids, or a list of those."""
    is_one = isinstance(given, str) or (isinstance(given, list) and given and isinstance(given[0], int))
    return [given] if is_one else given


def refuse_media(kind: Any) -> Any:
    if isinstance(kind, str) and kind in MEDIA:
        raise ValueError(f"{MEDIA[kind]}s are not supported; this model reads only text.")
    return kind


AnyText = Annotated[str, BeforeValidator(as_text)]
Id = Annotated[str, Field(coerce_numbers_to_str=True)]


class TextPart(Fields):
    type: Annotated[Literal["text", "input_text", "output_text"], BeforeValidator(refuse_media)] = "text"
    text: str

    @model_validator(mode="before")
    @classmethod
    def _read_any_text(cls, given: Any) -> Any:
        return given if (text := text_in(given)) is None else {"text": text}


Content = Annotated[Many[TextPart], BeforeValidator(as_parts, json_schema_input_type=str | list[TextPart])]


def join(content: Iterable[TextPart]) -> str:
    return "\n".join(part.text for part in content)


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str, text: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def as_arguments(given: Any) -> Any:
    return given if isinstance(given, str | dict) else as_text(given)


CallArguments = Annotated[str | Json, BeforeValidator(as_arguments)]


class ThinkingPart(Fields):
    type: str = "thinking"
    thinking: AnyText = Field("", validation_alias=AliasChoices("thinking", "reasoning", "text", "summary"))


class CallPart(Fields):
    """Anthropic's `tool_use` block, or an entry of OpenAI's `tool_calls`."""

    type: str = "tool_use"
    id: Id = ""
    name: str
    arguments: CallArguments = Field("", validation_alias=AliasChoices("input", "arguments", "args"))

    @model_validator(mode="before")
    @classmethod
    def _unnest(cls, given: Any) -> Any:
        match given:
            case {"custom": {"name": name, "input": text}}:
                return {"id": given.get("id"), "name": name, "arguments": {"input": text}}
            case {"function": dict(function)}:
                return function | {"id": given.get("id")}
        return given


class ResultPart(Fields):
    type: str = "tool_result"
    tool_use_id: Id = ""
    content: AnyText = ""


def part_tag(part: Any) -> str:
    kind = type_of(part)
    if kind.endswith("tool_use") or kind == "tool_call":
        return "Call"
    if kind.endswith("tool_result"):
        return "Result"
    return "Thinking" if kind in ("thinking", "redacted_thinking", "reasoning") else "Text"


AnyPart = Annotated[
    Annotated[TextPart, Tag("Text")]
    | Annotated[ThinkingPart, Tag("Thinking")]
    | Annotated[CallPart, Tag("Call")]
    | Annotated[ResultPart, Tag("Result")],
    Discriminator(part_tag),
]


class Message(Fields):
    """Chat has fields for reasoning, calls and results, where Messages has parts. Either form is read."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Many[AnyPart], BeforeValidator(as_parts, json_schema_input_type=str | list[AnyPart])
    ] = Field([])
    name: str | None = None
    reasoning_content: AnyText = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    refusal: AnyText = ""
    tool_calls: Many[CallPart] = Field([])
    function_call: CallPart | None = None
    tool_call_id: Id | None = None

    @model_validator(mode="before")
    @classmethod
    def _make_history_legible(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(role := given.get("role"), str):
            return given
        role, content = ROLES.get(role, role), given.get("content")
        if role == "tool" and content is not None:
            content = as_text(content)
        elif role == "assistant" and isinstance(content, list):
            content = [as_text(part) if part_tag(part) == "Text" else part for part in content]
        return given | {"role": role, "content": content}

    def messages(self) -> list[Json]:
        """Each result is a message of its own. A user's come first; a hosted tool's splits the reply."""
        messages: list[Json] = []
        parts: list[TextPart | ThinkingPart | CallPart] = []
        for part in self.content:
            if not isinstance(part, ResultPart):
                parts.append(part)
                continue
            if self.role == "assistant" and parts:
                messages.append(self._message(parts))
                parts = []
            messages.append(tool_result(part.tool_use_id, part.content))
        if self.refusal:
            parts.append(TextPart(text=self.refusal))
        if self.reasoning_content and not any(isinstance(part, ThinkingPart) for part in parts):
            parts.append(ThinkingPart(thinking=self.reasoning_content))
        if calls := self.tool_calls or list(filter(None, [self.function_call])):
            parts = [*(part for part in parts if not isinstance(part, CallPart)), *calls]  # some send both
        return [*messages, self._message(parts)] if parts or not messages else messages

    def _message(self, parts: list[TextPart | ThinkingPart | CallPart]) -> Json:
        thoughts = (part.thinking for part in parts if isinstance(part, ThinkingPart))
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": "\n".join(filter(None, thoughts)),
            "tool_calls": [
                tool_call(part.id, part.name, part.arguments) for part in parts if isinstance(part, CallPart)
            ],
        }
        message = {"role": self.role, "content": join(part for part in parts if isinstance(part, TextPart))}
        return message | {key: value for key, value in optional.items() if value}


class MessageWithContent(Message):
    """Unlike chat, Messages and Responses do not let a user's content be absent."""

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is required")
        return self
