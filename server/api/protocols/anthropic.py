"""Anthropic's /v1/messages."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from tailrace.server.api.protocols.common import (
    BlocksReply,
    Body,
    Content,
    Many,
    OutputFormat,
    ToolName,
    as_parts,
    join,
    named_frame,
    tool_call,
)
from tailrace.server.api.protocols.errors import anthropic_error
from tailrace.server.text import limits
from tailrace.server.text.answer import Block
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Conversation, Fields, Generation, Json, RequestError, Stops, Tool

BILLING_HEADER = "x-anthropic-billing-header"  # differs in every request, so it would defeat the prefix cache
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field({})


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = Field([])


AnyBlock = Annotated[TextBlock | ThinkingBlock | ToolUse | ToolResult, Field(discriminator="type")]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[AnyBlock], BeforeValidator(as_parts, json_schema_input_type=str | list[AnyBlock])]

    def messages(self) -> list[Json]:
        """Each tool result is a message of its own, ahead of whatever else the turn says."""
        results: list[Json] = []
        texts, thoughts, calls = [], [], []
        for block in self.content:
            if isinstance(block, TextBlock):
                texts.append(block.text)
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            elif isinstance(block, ToolUse):
                calls.append(tool_call(block.id, block.name, block.input))
            else:
                results.append(
                    {"role": "tool", "tool_call_id": block.tool_use_id, "content": join(block.content)}
                )
        rest = {
            "content": "\n".join(texts),
            "reasoning_content": "\n".join(thoughts) or None,
            "tool_calls": calls,
        }
        return results if results and not texts else [*results, {"role": self.role, **rest}]


class ClientTool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Json = Field({})
    strict: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: str


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(Body):
    messages: Many[Turn] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Content = Field([])
    stop_sequences: Stops | None = None
    tools: Many[ClientTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = Field({})
    n: Literal[1] = 1
    unsupported = ("container", "mcp_servers", *Body.unsupported)

    def conversation(self) -> Conversation:
        system = join(part for part in self.system if not part.text.startswith(BILLING_HEADER))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in turn.messages()]
        choice = self.tool_choice
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return Conversation(
            messages,
            tools=[Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            named_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=False if choice.disable_parallel_tool_use else None,
            reasoning_effort=self.output_config.effort,
            template_variables=thinking | self.chat_template_kwargs,
            continue_final_message=messages[-1]["role"] == "assistant",
        )

    def generation(self) -> Generation:
        return Generation(
            self.options(self.output_config.format, "output_config.format", stop=self.stop_sequences),
            self.conversation(),
            stream=self.stream,
            fit_context=True,  # max_tokens is mandatory, so agents set it very high
            prompt_field="messages",
            constraint_field="output_config.format",
        )

    def reply(self, job: Job, model: str) -> "MessagesReply":
        return MessagesReply(job, model)


def content_block(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    arguments = None
    with suppress(ValueError):
        arguments = from_json(text, allow_partial=True, allow_inf_nan=False)
    given = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": given}


class MessagesReply(BlocksReply):
    id_prefix = "msg_"

    def whole(self) -> Json:
        content = [content_block(block, block.text) for block in self.answer.blocks]
        return self._message() | self._ending() | {"content": content}

    def opening(self) -> Iterable[bytes]:
        yield named_frame({"type": "message_start", "message": self._message()})

    def open_block(self, block: Block) -> Iterable[bytes]:
        empty = content_block(block, "")
        yield named_frame({"type": "content_block_start", "index": block.index, "content_block": empty})

    def fill_block(self, block: Block, text: str) -> Iterable[bytes]:
        kind, key = DELTAS[block.kind]
        yield named_frame(
            {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
        )

    def close_block(self, block: Block) -> Iterable[bytes]:
        yield named_frame({"type": "content_block_stop", "index": block.index})

    def closing(self) -> Iterable[bytes]:
        yield named_frame({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield named_frame({"type": "message_stop"})

    def failure(self, error: RequestError) -> bytes:
        return named_frame(anthropic_error(error))

    def _message(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _ending(self) -> Json:
        reason = "stop_sequence" if self.answer.stop else STOP_REASONS[self.answer.finish or "stop"]
        return {"stop_reason": reason, "stop_sequence": self.answer.stop}

    def _usage(self) -> Json:
        """Anthropic does not count cached tokens as input."""
        usage = self.job.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
        }
