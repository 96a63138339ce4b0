"""A conversation as prompt tokens. Only the template makes control tokens."""

import inspect
from contextlib import suppress
from functools import partial

from tailrace.server.messages import EngineError
from tailrace.server.text.fitting import Fitter
from tailrace.server.text.history import standardize
from tailrace.server.text.learning import Learner
from tailrace.server.text.markup import words
from tailrace.server.text.quoting import Quoter
from tailrace.server.text.renderer import Renderer, TemplateFailure
from tailrace.server.text.request import Conversation, Json, RequestError
from tailrace.server.text.thinking import ThinkingControls
from tailrace.server.text.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str | None, default_variables: Json | None = None):
        self._tokenizer, self._defaults = tokenizer, default_variables or {}
        self._reserved = {"messages", *inspect.signature(tokenizer.pretrained.apply_chat_template).parameters}
        if reserved := self._reserved & self._defaults.keys():
            raise EngineError(f"--default-chat-template-kwargs cannot set {min(reserved)}.")
        try:
            renderer = Renderer(tokenizer, source)
        except TemplateFailure as failure:
            raise EngineError(f"Cannot use the chat template: {failure}") from failure
        self.source = renderer.source
        self._thinking = ThinkingControls(renderer)
        learner = Learner(renderer, self._thinking.variables(True, None), tokenizer.added)
        self.markup = learner.markup
        ends = (tokenizer.added.get(marker) for marker in learner.turn_ends)
        self.turn_ends = [token for token in ends if token is not None and token in tokenizer.special]
        self.thought_tokens = self._special_tokens(self.markup.other_text)
        self.call_tokens = self._special_tokens(self.markup.call_text)
        self._fitter = Fitter(renderer, self.markup)
        self._quoter = Quoter(tokenizer, f"{self.source} {self.markup.call_text} {self.markup.other_text}")
        # Templates find old reasoning in the assistant's content by these.
        self._thought_markers = [] if self.markup.final_header else words(" ".join(self.markup.thought))

    def encode(self, conversation: Conversation, limit: int, field: str) -> list[int]:
        if reserved := self._reserved & conversation.template_variables.keys():
            raise RequestError(
                f"chat_template_kwargs: {min(reserved)} cannot be set.", "chat_template_kwargs"
            )
        thinking = self._thinking.variables(conversation.thinking, conversation.reasoning_effort)
        variables = self._defaults | thinking | conversation.template_variables
        tools = [tool.declaration() for tool in conversation.tools if conversation.tool_choice != "none"]
        messages, continued = standardize(conversation.messages), conversation.continue_final_message
        render = partial(
            self._fitter.render,
            add_generation_prompt=conversation.add_generation_prompt and not continued,
            continue_final_message=continued,
        )
        text = None
        with suppress(TemplateFailure):  # quoting may yet help, but is too slow for a hopeless text
            text = render(messages, tools, variables)
            self._tokenizer.refuse_hopeless(text, limit, field)
        quoted = list(map(self._quote, messages)), self._quoter.quote(tools), self._quoter.quote(variables)
        try:
            if text is None or quoted != (messages, tools, variables):
                text = render(*quoted)
        except TemplateFailure as failure:
            raise RequestError(f"{field}: the chat template failed: {failure}", field) from failure
        return self._quoter.encode(text)

    def _special_tokens(self, markup: str) -> dict[str, int]:
        added, special = self._tokenizer.added, self._tokenizer.special
        return {text: token for text, token in added.items() if token in special and text in markup}

    def _quote(self, message: Json) -> Json:
        spared = self._thought_markers if message["role"] == "assistant" else ()
        return {
            key: self._quoter.quote(value, spared if key == "content" else ())
            for key, value in message.items()
        }
