"""The tools that a request offers and chooses among, as each protocol spells them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from tailrace.server.api.protocols.content import Many, type_of
from tailrace.server.text import limits
from tailrace.server.text.request import Constraint, Fields, Json, RequestError, Tool

CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
OWN_TYPES = ("", "function", "custom", "namespace")
ToolName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_object(arguments: str) -> Json:
    """As much of a call's arguments as was written."""
    with suppress(ValueError):
        if isinstance(given := from_json(arguments, allow_partial=True, allow_inf_nan=False), dict):
            return given
    return {}


def custom_input(arguments: str) -> str:
    return str(read_object(arguments).get("input", arguments))


def without_hosted(tools: Any) -> Any:
    """Agents offer the provider's own tools, such as web search, whether the user wants them or not."""
    return [tool for tool in tools if type_of(tool) in OWN_TYPES] if isinstance(tools, list) else tools


class Nested(Fields):
    """Chat nests an object's fields under its type, where the newer protocols do not."""

    @model_validator(mode="before")
    @classmethod
    def _unnest(cls, given: Any) -> Any:
        inner = given.get(type_of(given) or "function") if isinstance(given, dict) else None
        return given | inner if isinstance(inner, dict) else given


class InputFormat(Nested):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class ToolDefinition(Nested):
    type: Literal["function", "custom", "namespace"] = "function"
    name: ToolName
    description: str = ""
    parameters: Json | None = Field(None, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    format: InputFormat = InputFormat()
    tools: "ToolDefinitions" = Field([])  # of a namespace
    function: Json | None = Field(None, exclude=True)  # chat's form, which many templates print as it is

    @property
    def custom(self) -> bool:
        """Takes free text, which the model writes as a function's only argument.

        Anthropic's custom tools have a schema, and are functions.
        """
        return self.type == "custom" and self.parameters is None

    def tool(self, name: str) -> Tool:
        if not self.custom:
            sent = {key: value for key, value in (self.function or {}).items() if value is not None}
            sent = sent if sent.get("name") == name else {}
            return Tool(name, self.description, self.parameters or {}, self.strict, sent=sent or None)
        if not (grammar := self.format.definition):
            return Tool(name, self.description, CUSTOM_PARAMETERS)
        form = Constraint(regex=grammar) if self.format.syntax == "regex" else Constraint(grammar=grammar)
        description = f"{self.description}\nThe input follows this grammar:\n{grammar}"
        return Tool(name, description, CUSTOM_PARAMETERS, input_form=form)


ToolDefinitions = Annotated[
    Many[ToolDefinition], Field(max_length=limits.TOOLS), BeforeValidator(without_hosted)
]


class Offered(NamedTuple):
    definition: ToolDefinition
    namespace: str | None = None


def offered(definitions: Sequence[ToolDefinition]) -> dict[str, Offered]:
    """By the name that the model sees."""
    tools: list[Offered] = []
    for outer in definitions:
        inner = [Offered(tool, outer.name) for tool in outer.tools]
        tools += inner if outer.type == "namespace" else [Offered(outer)]
    if len(tools) > limits.TOOLS:
        raise RequestError(f"tools: a request offers at most {limits.TOOLS}.", "tools")
    return {full_name(tool.namespace, tool.definition.name): tool for tool in tools}


class ToolChoice(Nested):
    type: Literal["auto", "none", "required", "any", "function", "custom", "tool", "allowed_tools"] = (
        "function"
    )
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Many["ToolChoice"], BeforeValidator(without_hosted)] = Field(
        default=[]
    )  # the allowed ones
    disable_parallel_tool_use: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read_word(cls, given: Any) -> Any:
        return {"type": given or "auto"} if isinstance(given, str) or given == {} else given


class ToolFields(Fields):
    tools: ToolDefinitions = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool | None = None

    def tool_use(self) -> Json:
        """The fields of a Conversation that concern tools."""
        choice, tools = self.tool_choice, offered(self.tools)
        mode: str = choice.type
        if mode == "allowed_tools":
            allowed = {full_name(tool.namespace, tool.name) for tool in choice.tools}
            tools = {name: tool for name, tool in tools.items() if {name, tool.namespace} & allowed}
            mode = choice.mode
        if (named := mode in ("function", "custom", "tool")) and not choice.name:
            raise RequestError("tool_choice: it needs the name of a tool.", "tool_choice")
        return {
            "tools": [tool.definition.tool(name) for name, tool in tools.items()],
            "tool_choice": mode if mode in ("auto", "none") else "required",
            "named_tool": full_name(choice.namespace, choice.name) if named else None,
            "parallel_calls": False if choice.disable_parallel_tool_use else self.parallel_tool_calls,
        }
