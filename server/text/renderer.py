"""Runs a chat template, and finds out by trial in which form it takes messages and tools."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from tailrace.server.text.request import Json
from tailrace.server.text.tokenizer import Tokenizer

SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class TemplateFailure(Exception):
    """A template is a program, and can fail in any way."""


def mark(label: object) -> str:
    """Text to look for in a prompt. No template trims, escapes or already holds it."""
    return f"zq{label}qz"


def say(role: str, content: str, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def probe_call(label: object, arguments: Json) -> Json:
    function = {"name": mark(f"name{label}"), "arguments": arguments}
    return {"id": f"call_{label}", "type": "function", "function": function}


def probe_result(call: Json, content: str) -> Json:
    return say("tool", content, tool_call_id=call["id"], name=call["function"]["name"])


QUESTION = say("user", mark("question"))
PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "string", "description": "A."}},
    "required": ["a"],
}
TOOL = {"type": "function", "function": {"name": mark("tool"), "description": "T.", "parameters": PARAMETERS}}


class Renderer:
    def __init__(self, tokenizer: Tokenizer, source: str | None):
        """Raises TemplateFailure if the template cannot render even one question."""
        self._pretrained, self._given = tokenizer.pretrained, source
        self.source: str = tokenizer.pretrained.get_chat_template(source, tools=[{}])
        self._parts = self._strings = self._short_ids = self._needs_tool_list = False
        self.tools_variable: str | None = "tools"
        self._needs_tool_list = not self.probe([QUESTION]) and bool(self.probe([QUESTION], tools=[TOOL]))
        self._find_content_form()
        self.render([QUESTION])
        self._find_tools_variable()
        self._find_call_form()

    def _find_content_form(self) -> None:
        chat = [QUESTION, say("assistant", mark("answer")), say("user", "More.")]
        if not self.shows(chat, "question", "answer"):
            self._parts = True
            self._parts = self.shows(chat, "question", "answer")

    def _find_tools_variable(self) -> None:
        """An early template of SmolLM3 takes only `xml_tools` and `python_tools`."""
        for name in ("tools", *dict.fromkeys(re.findall(r"\w+_tools\b", self.source)), None):
            self.tools_variable = name
            if self.shows([QUESTION], "tool", tools=[TOOL]):
                return

    def _find_call_form(self) -> None:
        chat = [QUESTION, say("assistant", "", tool_calls=[probe_call(1, {"a": mark("value")})])]
        for form in ((False, False), (False, True), (True, False)):
            self._strings, self._short_ids = form
            if self.shows(chat, "value", tools=[TOOL]):
                return
        self._strings = False

    def render(
        self, messages: Sequence[Json], tools: Sequence[Json] = (), variables: Json | None = None, **how: bool
    ) -> str:
        name = self.tools_variable
        offered = {name: list(tools)} if name and (tools or self._needs_tool_list) else {}
        try:
            return self._pretrained.apply_chat_template(
                [self._convert(message) for message in messages],
                chat_template=self._given,
                tokenize=False,
                **{"add_generation_prompt": True} | (variables or {}) | offered | how,
            )
        except Exception as error:
            raise TemplateFailure(str(error)[:300]) from error

    def probe(self, messages: Sequence[Json], **how: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, **how)
        except TemplateFailure:
            return ""

    def shows(self, messages: Sequence[Json], *labels: object, **how: Any) -> bool:
        text = self.probe(messages, **how)
        return all(mark(label) in text for label in labels)

    def call_id(self, given: str) -> str:
        """Mistral insists on nine letters and digits."""
        if not self._short_ids or SHORT_ID.fullmatch(given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def _convert(self, message: Json) -> Json:
        message = dict(message)
        if self._parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_call_id" in message:
            message["tool_call_id"] = self.call_id(message["tool_call_id"])
        if "tool_calls" in message:
            message["tool_calls"] = [self._convert_call(call) for call in message["tool_calls"]]
        return message

    def _convert_call(self, call: Json) -> Json:
        function = call["function"]
        if self._strings:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"id": self.call_id(call["id"]), "function": function}
