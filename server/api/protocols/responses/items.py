"""The items of a Responses conversation, and the messages that they amount to."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag

from tailrace.server.api.protocols.content import (
    AnyText,
    CallArguments,
    Id,
    Many,
    MessageWithContent,
    as_text,
    tool_call,
    tool_result,
    type_of,
)
from tailrace.server.api.protocols.tools import ToolDefinitions, full_name
from tailrace.server.text import limits
from tailrace.server.text.request import Fields, Json

BOOKKEEPING_TYPES = ("compaction", "compaction_trigger", "configuration_update", "mcp_list_tools")
RESULT_KEYS = ("output", "outputs", "results", "error")


def assistant(**fields: Any) -> Json:
    return {"role": "assistant", "content": "", **fields}


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: AnyText = ""
    summary: AnyText = ""

    def messages(self) -> list[Json]:
        text = self.content or self.summary
        return [assistant(reasoning_content=text)] if text else []


class CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: Id = ""
    name: str
    namespace: str | None = None
    arguments: CallArguments = ""
    input: str = ""

    def messages(self) -> list[Json]:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        call = tool_call(self.call_id, full_name(self.namespace, self.name), arguments)
        return [assistant(tool_calls=[call])]


class ResultItem(Fields):
    type: str = "function_call_output"
    call_id: Id = ""
    output: AnyText = ""
    tools: ToolDefinitions = Field([])  # those that a search for tools has found

    def messages(self) -> list[Json]:
        return [tool_result(self.call_id, self.output or ", ".join(tool.name for tool in self.tools))]


class ToolsItem(Fields):
    type: Literal["additional_tools"]
    tools: ToolDefinitions

    def messages(self) -> list[Json]:
        return []


class ForeignItem(Fields):
    """What only another provider makes: mostly calls of its own tools, such as `web_search_call`."""

    model_config = ConfigDict(extra="allow")
    type: str
    id: Id = ""
    call_id: Id | None = None  # set if the client runs the tool, whose result is then an item of its own
    name: str = ""
    status: str = "completed"

    def messages(self) -> list[Json]:
        rest = dict(self.model_extra or {})
        if self.type in BOOKKEEPING_TYPES:
            return []
        if not self.type.endswith("_call"):
            return [{"role": "user", "content": as_text({"type": self.type} | rest)}]
        if self.type == "image_generation_call" and rest.pop("result", None):
            rest["output"] = {"type": "image"}
        results = [as_text(rest.pop(key)) for key in RESULT_KEYS if key in rest]
        name, call_id = self.name or self.type.removesuffix("_call"), self.call_id or self.id
        call = assistant(tool_calls=[tool_call(call_id, name, as_text(rest.get("arguments", rest)))])
        return [call] if self.call_id else [call, tool_result(call_id, "\n".join(results) or self.status)]


class Reference(Fields):
    type: Literal["item_reference"] = "item_reference"
    id: str


def item_tag(item: Any) -> str:
    kind = type_of(item)
    if kind.endswith("_output"):
        return "Result"
    if not kind and isinstance(item, dict) and "id" in item and "role" not in item:
        return "Reference"
    return {
        "": "Message",
        "message": "Message",
        "reasoning": "Reasoning",
        "function_call": "Call",
        "custom_tool_call": "Call",
        "additional_tools": "Tools",
        "item_reference": "Reference",
    }.get(kind, "Foreign")


def as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Annotated[
    Annotated[MessageWithContent, Tag("Message")]
    | Annotated[ReasoningItem, Tag("Reasoning")]
    | Annotated[CallItem, Tag("Call")]
    | Annotated[ResultItem, Tag("Result")]
    | Annotated[ToolsItem, Tag("Tools")]
    | Annotated[ForeignItem, Tag("Foreign")]
    | Annotated[Reference, Tag("Reference")],
    Discriminator(item_tag),
]
Items = Annotated[
    Many[Item],
    Field(max_length=limits.MESSAGES),
    BeforeValidator(as_items, json_schema_input_type=str | list[Item]),
]


def join_turns(messages: Iterable[Json]) -> list[Json]:
    """Reasoning, text and calls are separate items, and a run of them is one turn of the assistant."""
    joined: list[Json] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role != "assistant":
            joined += run
            continue
        pieces = list(run)
        turn = assistant(tool_calls=[call for piece in pieces for call in piece.get("tool_calls", ())])
        for key in ("content", "reasoning_content"):
            if texts := [piece[key] for piece in pieces if piece.get(key)]:
                turn[key] = "\n\n".join(texts)
        joined.append(turn)
    return joined
