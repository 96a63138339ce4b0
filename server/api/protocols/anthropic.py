"""Anthropic's /v1/messages."""

from collections.abc import Iterable
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from tailrace.server.api.protocols.body import GenerationBody, OutputFormat, Thinking
from tailrace.server.api.protocols.content import Content, Many, MessageWithContent, join
from tailrace.server.api.protocols.errors import anthropic_error
from tailrace.server.api.protocols.reply import BlocksReply, Framing, named_frame
from tailrace.server.api.protocols.tools import ToolFields, read_object
from tailrace.server.text import limits
from tailrace.server.text.answer import ContentBlock
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Conversation, Fields, Generation, Json, Stops

BILLING_HEADER = "x-anthropic-billing-header"  # differs in every request, so it would defeat the prefix cache
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(GenerationBody, ToolFields):
    framing = Framing(
        keep_alive=lambda model: named_frame({"type": "ping"}),
        error=lambda error: named_frame(anthropic_error(error)),
    )
    messages: Many[MessageWithContent] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Content = Field([])
    stop: Stops = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    thinking: Thinking = Thinking(type="disabled")  # clients that did not ask for it read `content[0].text`
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where the format was before `output_config`
    chat_template_kwargs: Json = Field({})
    n: Literal[1] = 1
    unsupported: ClassVar[Json] = GenerationBody.unsupported | dict.fromkeys(("container", "prompt_logprobs"))

    def conversation(self) -> Conversation:
        system = join(part for part in self.system if not part.text.startswith(BILLING_HEADER))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += [plain for message in self.messages for plain in message.messages()]
        return Conversation(
            messages,
            **self.tool_use(),
            thinking=self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            reasoning_budget=self.thinking.budget_tokens,
            template_variables=self.chat_template_kwargs,
            continue_final_message=messages[-1]["role"] == "assistant",
        )

    def generation(self) -> Generation:
        return self.generating(
            self.conversation(),
            self.output_config.format or self.output_format,
            "output_config.format",
            fit_context=True,  # max_tokens is mandatory, so agents set it very high
            prompt_field="messages",
        )

    def reply(self, job: Job, model: str) -> "MessagesReply":
        return MessagesReply(job, model)


def content_block(block: ContentBlock, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": read_object(text)}


class MessagesReply(BlocksReply):
    id_prefix = "msg_"

    def whole(self) -> Json:
        content = [content_block(block, block.text) for block in self.answer.blocks]
        return self._message() | self._ending() | {"content": content}

    def opening(self) -> Iterable[bytes]:
        yield named_frame({"type": "message_start", "message": self._message()})

    def open_block(self, block: ContentBlock) -> Iterable[bytes]:
        empty = content_block(block, "")
        yield named_frame({"type": "content_block_start", "index": block.index, "content_block": empty})

    def fill_block(self, block: ContentBlock, text: str) -> Iterable[bytes]:
        kind, key = DELTAS[block.kind]
        yield named_frame(
            {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
        )

    def close_block(self, block: ContentBlock) -> Iterable[bytes]:
        yield named_frame({"type": "content_block_stop", "index": block.index})

    def closing(self) -> Iterable[bytes]:
        yield named_frame({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield named_frame({"type": "message_stop"})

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
