"""A request to OpenAI's /v1/responses."""

from collections.abc import Collection
from typing import Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, TypeAdapter
from pydantic_core import from_json, to_json

from tailrace.server.api.protocols.body import GenerationBody, OutputFormat, TokenLimit, max_tokens_field
from tailrace.server.api.protocols.reply import Framing
from tailrace.server.api.protocols.responses.ids import conversation_digest, digest_in
from tailrace.server.api.protocols.responses.items import (
    Item,
    Items,
    Reference,
    ResultItem,
    ToolsItem,
    join_turns,
)
from tailrace.server.api.protocols.responses.reply import ResponsesReply, error_event
from tailrace.server.api.protocols.responses.store import ResponseStore
from tailrace.server.api.protocols.tools import ToolFields, offered
from tailrace.server.text import limits
from tailrace.server.text.frontend import Frontend, Job
from tailrace.server.text.request import Conversation, Fields, Generation, Json, RequestError

ITEM: TypeAdapter[Any] = TypeAdapter(Item)


class Text(Fields):
    format: OutputFormat | None = None


class Reasoning(Fields):
    effort: str | None = None


class ResponsesBody(GenerationBody, ToolFields):
    framing = Framing(error=error_event)
    input: Items = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_tokens: TokenLimit = max_tokens_field("max_output_tokens")
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    thinking_token_budget: TokenLimit = None
    chat_template_kwargs: Json = Field({})
    metadata: Json = Field({})
    n: Literal[1] = 1
    unsupported: ClassVar[Json] = GenerationBody.unsupported | dict.fromkeys(
        ("background", "conversation", "prompt", "prompt_logprobs", "top_logprobs")
    )
    _store: ResponseStore = PrivateAttr(default_factory=ResponseStore)
    _digest: str = PrivateAttr()
    _asked: list[bytes] = PrivateAttr()  # the messages, to be stored with the response

    def attach(self, frontend: Frontend, store: ResponseStore) -> None:
        self._store = store

    def generation(self) -> Generation:
        messages = self._messages()
        self._asked = list(map(to_json, messages)) if self.store else []
        question = next((message["content"] for message in messages if message["role"] == "user"), None)
        previous = self.previous_response_id
        self._digest = digest_in(previous) if previous else conversation_digest(question)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        conversation = Conversation(
            system + messages,
            **self.tool_use(),
            reasoning_effort=self.reasoning.effort,
            reasoning_budget=self.thinking_token_budget,
            template_variables=self.chat_template_kwargs,
        )
        return self.generating(conversation, self.text.format, "text.format", prompt_field="input")

    def reply(self, job: Job, model: str) -> ResponsesReply:
        repeated = {"instructions", "metadata", "previous_response_id", "store", "temperature", "top_p"}
        choice = self.tool_choice.model_dump(exclude_unset=True)
        settings = self.model_dump(include=repeated) | {
            "max_output_tokens": self.max_tokens,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": choice["type"] if choice.keys() == {"type"} else choice,
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools],
        }

        def keep(response: Json) -> None:
            if self.store:
                self._store.add(response, self._asked)

        return ResponsesReply(job, model, self._digest, settings, offered(self.tools), keep)

    def _messages(self) -> list[Json]:
        """Those of the previous response, and then the input, with its references looked up."""
        earlier, output = self._previous()
        size = sum(map(len, earlier))
        items = list(map(ITEM.validate_json, output))
        for item in self.input:
            if isinstance(item, Reference):
                size += len(stored := self._store.item(item.id))
                if size > limits.BODY_BYTES:
                    message = f"input: the stored items come to more than {limits.BODY_BYTES} bytes."
                    raise RequestError(message, "input", status=413)
                item = ITEM.validate_json(stored)
            elif isinstance(item, ToolsItem | ResultItem):
                self.tools += item.tools
            items.append(item)
        later = (message for item in items for message in item.messages())
        messages = join_turns([*map(from_json, earlier), *later])
        if not 0 < len(messages) <= limits.MESSAGES:
            raise RequestError(f"input: a conversation has from 1 to {limits.MESSAGES} messages.", "input")
        return messages

    def _previous(self) -> tuple[Collection[bytes], Collection[bytes]]:
        """Its messages and its output."""
        if not self.previous_response_id:
            return (), ()
        try:
            previous = self._store.get(self.previous_response_id)
        except RequestError as error:
            field = "previous_response_id"
            raise RequestError(f"{field}: {error}", field, code="previous_response_not_found") from None
        return previous.messages, previous.output.values()
