"""A conversation as prompt tokens. Only the template makes control tokens."""

import inspect
import re
import secrets
from typing import Any

from tailrace.server.messages import EngineError
from tailrace.server.text.formats import find_format
from tailrace.server.text.history import Abilities, fit_roles, spell_out_tools, standardize
from tailrace.server.text.request import Conversation, Json, RequestError
from tailrace.server.text.tokenizer import Tokenizer

# Goes inside each control token that a request quotes, and the prompt is tokenized in the pieces between.
# transformers' own sanitizing misses the keys of tool schemas, and templates that escape what they print.
SEAM = str(secrets.randbits(128))


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None):
        self._tokenizer = tokenizer
        self._given = source
        self.source: str = tokenizer.pretrained.get_chat_template(source, tools=[{}])
        self.format = find_format(self.source)
        try:
            self._render([{"role": "user", "content": "Hello"}])
        except RequestError as error:
            raise EngineError(f"Cannot use the chat template: {error.__cause__}") from error
        self._abilities = Abilities(
            system=self._shows("system", "user"),
            late_system=self._shows("user", "assistant", "system", "user"),
            repeated_role=self._shows("user", "user"),
        )
        self._reserved = {"messages", *inspect.signature(tokenizer.pretrained.apply_chat_template).parameters}
        self._controls = {
            text
            for text, token in tokenizer.added.items()
            if len(text.strip()) > 1 and (token in tokenizer.special or text in self.source)
        }
        self._control_lengths = {len(text) for text in self._controls}
        starts = {re.escape(text[0]) + f"(?={re.escape(text[1])})" for text in self._controls}
        self._control_start = re.compile("|".join(starts) or "(?!)")

    def encode(self, conversation: Conversation, limit: int, field: str) -> list[int]:
        variables = dict(conversation.template_variables)
        if reserved := self._reserved & variables.keys():
            raise RequestError(
                f"chat_template_kwargs: {min(reserved)} cannot be set.", "chat_template_kwargs"
            )
        if effort := conversation.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        tools = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters or {"type": "object", "properties": {}},
                },
            }
            for tool in conversation.tools
            if conversation.tool_choice != "none"
        ]

        def render(messages: list[Json], tools: list[Json], variables: Json) -> str:
            messages = [dict(message) for message in messages]
            if not self.format.native:
                messages, tools = spell_out_tools(messages, tools), []
            return self._render(
                fit_roles(messages, self._abilities),
                field,
                variables,
                tools=tools or None,
                add_generation_prompt=conversation.add_generation_prompt and not continued,
                continue_final_message=continued,
            )

        continued = conversation.continue_final_message
        inputs: list[Any] = [standardize(conversation.messages, self.format), tools, variables]
        text = render(*inputs)
        self._tokenizer.refuse_hopeless(text, limit, field)
        if (defused := self._defuse(inputs)) != inputs:
            text = render(*defused)
        return self._encode_pieces(text.split(SEAM))

    def _render(
        self, messages: list[Json], field: str = "", variables: Json | None = None, **how: Any
    ) -> str:
        try:
            return self._tokenizer.pretrained.apply_chat_template(
                messages, chat_template=self._given, tokenize=False, **how, **(variables or {})
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"{field}: the chat template failed: {str(error)[:300]}", field) from error

    def _shows(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"{SEAM}{index}"} for index, role in enumerate(roles)]
        try:
            text = self._render(messages)
        except RequestError:
            return False
        return all(message["content"] in text for message in messages)

    def _defuse(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_start.sub(self._seam, value)
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._defuse(item) for item in value]
        return value

    def _seam(self, match: re.Match[str]) -> str:
        candidates = (
            match.string[match.start() : match.start() + length] for length in self._control_lengths
        )
        return match[0] if self._controls.isdisjoint(candidates) else match[0] + SEAM

    def _encode_pieces(self, pieces: list[str]) -> list[int]:
        encode = self._tokenizer.encode
        tokens = encode(pieces[0])
        # Behind a newline, SentencePiece adds none of the space that it puts at the start of a text.
        newline = encode("\n") if len(pieces) > 1 else []
        for piece in pieces[1:]:
            behind = encode("\n" + piece)
            tokens += behind[len(newline) :] if behind[: len(newline)] == newline else encode(piece)
        return tokens
