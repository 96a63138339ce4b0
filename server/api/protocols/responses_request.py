"""A request to OpenAI's /v1/responses, which keeps no state here."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tailrace.server.api.protocols.common import (
    Body,
    Content,
    Function,
    Many,
    OutputFormat,
    ToolName,
    join,
    tool_call,
)
from tailrace.server.api.protocols.responses_reply import ResponsesReply, WireName
from tailrace.server.text import limits
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Conversation, Fields, Generation, Json, Tool

CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Content = Field([])
    summary: Content = Field([])


class CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class ResultItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


def as_items(given: Any) -> Any:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or len(items) > limits.MESSAGES:
        return items
    return [
        {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items
    ]


Item = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type")]
Items = Annotated[
    Many[Item],
    Field(min_length=1, max_length=limits.MESSAGES),
    BeforeValidator(as_items, json_schema_input_type=str | list[Item]),
]


class OwnTool(Function):
    """A custom tool takes free text, which the model writes as a function's only argument."""

    type: Literal["function", "custom"]
    format: Json = Field({})

    def tool_in(self, namespace: str | None) -> Tool:
        name = full_name(namespace, self.name)
        if self.type == "function":
            return Tool(name, self.description, self.parameters, self.strict)
        grammar = self.format.get("definition")
        rule = f"\nThe input follows this grammar:\n{grammar}" if grammar else ""
        return Tool(name, self.description + rule, CUSTOM_PARAMETERS)


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    tools: Many[OwnTool] = Field(max_length=limits.TOOLS)


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Text(Fields):
    format: OutputFormat | None = None


class Reasoning(Fields):
    effort: str | None = None


class ResponsesBody(Body):
    input: Items
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Many[Annotated[OwnTool | Namespace, Field(discriminator="type")]] = Field(
        [], max_length=limits.TOOLS
    )
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Json = Field({})
    metadata: Json = Field({})
    n: Literal[1] = 1
    truncation: Literal["disabled"] = "disabled"
    unsupported = (
        "previous_response_id",
        "conversation",
        "background",
        "prompt",
        "top_logprobs",
        *Body.unsupported,
    )

    def generation(self) -> Generation:
        choice = self.tool_choice
        conversation = Conversation(
            self._messages(),
            tools=[tool.tool_in(namespace) for namespace, tool in self._tools()],
            tool_choice="required" if isinstance(choice, NamedTool) else choice,
            named_tool=full_name(choice.namespace, choice.name) if isinstance(choice, NamedTool) else None,
            parallel_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            template_variables=self.chat_template_kwargs,
        )
        options = self.options(self.text.format, "text.format", max_tokens=self.max_output_tokens)
        return Generation(
            options, conversation, stream=self.stream, prompt_field="input", constraint_field="text.format"
        )

    def reply(self, job: Job, model: str) -> ResponsesReply:
        names = {
            full_name(namespace, tool.name): WireName(tool.name, namespace, tool.type == "custom")
            for namespace, tool in self._tools()
        }
        repeated = {
            "instructions",
            "max_output_tokens",
            "metadata",
            "temperature",
            "top_p",
        }
        settings = self.model_dump(include=repeated | {"tool_choice"})
        settings["parallel_tool_calls"] = self.parallel_tool_calls is not False
        settings["tools"] = [tool.model_dump(exclude_unset=True) for tool in self.tools]
        return ResponsesReply(job, model, settings, names)

    def _tools(self) -> list[tuple[str | None, OwnTool]]:
        tools: list[tuple[str | None, OwnTool]] = []
        for tool in self.tools:
            tools += (
                [(tool.name, inner) for inner in tool.tools]
                if isinstance(tool, Namespace)
                else [(None, tool)]
            )
        return tools

    def _messages(self) -> list[Json]:
        """Reasoning, text and calls are separate items, and a run of them is one turn of the assistant."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": join(item.output)})
                continue
            if isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": join(item.content)})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            turn = messages[-1]
            if isinstance(item, MessageItem):
                turn["content"] += "\n\n" * bool(turn["content"]) + join(item.content)
            elif isinstance(item, ReasoningItem):
                turn["reasoning_content"] = join(item.content or item.summary)
            else:
                arguments: str | Json = (
                    item.arguments if item.type == "function_call" else {"input": item.input}
                )
                turn["tool_calls"].append(
                    tool_call(item.call_id, full_name(item.namespace, item.name), arguments)
                )
        return messages
