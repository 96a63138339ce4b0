"""The reply of OpenAI's /v1/responses."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from tailrace.server.api.protocols.errors import openai_error
from tailrace.server.api.protocols.reply import BlocksReply, named_frame
from tailrace.server.api.protocols.responses.ids import PREFIX
from tailrace.server.api.protocols.tools import Offered, custom_input
from tailrace.server.text.answer import ContentBlock
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import Json, RequestError

ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}


def error_event(error: RequestError) -> bytes:
    nested = openai_error(error)
    return named_frame(nested["error"] | nested | {"type": "error", "sequence_number": 0})


def content_part(block: ContentBlock, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class ResponsesReply(BlocksReply):
    def __init__(
        self,
        job: Job,
        model: str,
        digest: str,
        settings: Json,
        tools: dict[str, Offered],
        keep: Callable[[Json], None],
    ):
        """`keep` gets the last form of the response before the client does."""
        self.id_prefix = PREFIX + digest
        super().__init__(job, model)
        self._settings, self._tools, self._keep = settings, tools, keep
        self._numbers = itertools.count()

    def whole(self) -> Json:
        return self._ended()

    def opening(self) -> Iterable[bytes]:
        return [
            self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")
        ]

    def open_block(self, block: ContentBlock) -> Iterable[bytes]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
        if block.kind != "call":
            yield self._about(block, "content_part.added", content_index=0, part=content_part(block, ""))

    def fill_block(self, block: ContentBlock, text: str) -> Iterable[bytes]:
        if block.kind == "text":
            yield self._about(block, "output_text.delta", content_index=0, delta=text, logprobs=[])
        elif block.kind == "reasoning":
            yield self._about(block, "reasoning_text.delta", content_index=0, delta=text)
        elif not self._is_custom(block):
            yield self._about(block, "function_call_arguments.delta", delta=text)

    def close_block(self, block: ContentBlock) -> Iterable[bytes]:
        item = self._item(block, done=True)
        if block.kind != "call":
            part = item["content"][0]
            yield self._about(block, f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            yield self._about(block, "content_part.done", content_index=0, part=part)
        elif self._is_custom(block):
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        else:
            yield self._about(
                block, "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        yield self._event("output_item.done", output_index=block.index, item=item)

    def closing(self) -> Iterable[bytes]:
        response = self._ended()
        yield self._event(response["status"], response=response)

    def failure(self, error: RequestError) -> bytes:
        """The outer `error` makes the SDK raise; agents read the response's own."""
        response = self._ended({"code": "server_error", "message": str(error)})
        return self._event("failed", response=response, **openai_error(error))

    def abandon(self) -> None:
        """It is kept all the same, as the client will refer to the items that it saw."""
        self._ended({"code": "server_error", "message": "The client left."})

    def _response(self, status: str) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model}
        return head | {"status": status, "error": None, "output": []} | self._settings

    def _ended(self, error: Json | None = None) -> Json:
        usage, cut = self.job.usage, self.answer.finish == "length"
        response = self._response("failed" if error else "incomplete" if cut else "completed") | {
            "error": error,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, done=True) for block in self.answer.blocks],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }
        self._keep(response)
        return response

    def _is_custom(self, block: ContentBlock) -> bool:
        return block.name in self._tools and self._tools[block.name].definition.custom

    def _item(self, block: ContentBlock, done: bool) -> Json:
        text = block.text if done else ""
        cut = self.answer.finish in ("length", None) and block is self.answer.blocks[-1]
        status = "in_progress" if not done else "incomplete" if cut else "completed"
        item: Json = {"id": ID_PREFIXES[block.kind] + block.id, "status": status}
        if block.kind != "call":
            item["content"] = [content_part(block, text)] if done else []
            own = (
                {"type": "message", "role": "assistant"}
                if block.kind == "text"
                else {"type": "reasoning", "summary": []}
            )
            return item | own
        item |= {"call_id": f"call_{block.id}", "name": block.name}
        if (tool := self._tools.get(block.name)) and tool.namespace:
            item |= {"name": tool.definition.name, "namespace": tool.namespace}
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": custom_input(text)}
        return item | {"type": "function_call", "arguments": text}

    def _about(self, block: ContentBlock, event: str, **fields: Any) -> bytes:
        return self._event(
            event, item_id=ID_PREFIXES[block.kind] + block.id, output_index=block.index, **fields
        )

    def _event(self, event: str, **fields: Any) -> bytes:
        return named_frame({"type": f"response.{event}", "sequence_number": next(self._numbers), **fields})
