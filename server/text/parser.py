"""Splits a reply into reasoning, text and tool calls while it streams."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic_core import from_json

from tailrace.server.text.arguments import copy_gemma, copy_xml
from tailrace.server.text.formats import Format
from tailrace.server.text.request import Tool
from tailrace.server.text.scanner import EndOfText, Reading, Scanner, Sink

Kind = Literal["text", "reasoning", "call", "arguments"]  # the text of a "call" is the tool's name
Stage = Literal["start", "reasoning", "answer"]
HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")


@dataclass(frozen=True, slots=True)
class Expectation:
    """What a reply may hold."""

    format: Format
    stage: Stage  # how far into the reply the prompt has already led
    tools: Mapping[str, Tool]
    must_call: bool = False
    parallel_calls: bool = True


def string_in(source: str) -> str:
    """The value of a JSON string. Anything else is empty."""
    with suppress(ValueError):
        if isinstance(value := from_json(source), str):
            return value
    return ""


class Parser:
    def __init__(self, expectation: Expectation, emit: Callable[[Kind, str], object]):
        self._format, self._tools = expectation.format, expectation.tools
        self._emit = emit
        self._scanner = Scanner()
        self._arguments = partial(emit, "arguments")
        # Beside enforced calls, text could only be a call that max_tokens cut short.
        self._write_text: Sink = len if expectation.must_call else partial(self._write, "text")
        self._space = ""  # held back, and dropped if markup comes next
        self._after_markup = expectation.stage == "reasoning"
        self.reasoning = False
        read = self._harmony if self._format.syntax == "harmony" else self._reply
        self._reading = self._to_the_end(read(expectation.stage))

    def feed(self, text: str, last: bool = False) -> None:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)

    def _to_the_end(self, reading: Reading[None]) -> Reading[None]:
        with suppress(EndOfText):
            yield from reading
        self._give_up_call()
        if not self.reasoning:
            self._emit("text", self._space)

    def _write(self, kind: Kind, text: str) -> None:
        if self._after_markup:
            text = text.lstrip()
            self._after_markup = not text
        body = text.rstrip()
        if body:
            self._emit(kind, self._space + body)
            self._space = ""
        self._space += text[len(body) :]

    def _markup(self) -> None:
        self._space, self._after_markup = "", True

    def _announce(self, name: str) -> None:
        self._scanner.record = None
        self._markup()
        self._emit("call", name)

    def _give_up_call(self) -> None:
        """What began like a call but never named a tool is text after all."""
        self._write_text("".join(self._scanner.record or ()))
        self._scanner.record = None

    def _think(self, *ends: str) -> Reading[None]:
        self._markup()
        self.reasoning = True
        yield from self._scanner.copy_until(partial(self._write, "reasoning"), *ends)
        self.reasoning = False
        self._markup()

    def _reply(self, stage: Stage) -> Reading[None]:
        scanner, form = self._scanner, self._format
        openers = (form.opener,) if self._tools and form.opener else ()
        if form.thought:
            start, end = form.thought
            if stage == "reasoning" or (stage == "start" and (yield from scanner.accept(start))):
                yield from self._think(end)
                scanner.take(len(end))
        if self._tools and not openers:
            yield from scanner.accept("<|python_tag|>")
            scanner.record = []
            yield from self._json_calls()
            self._give_up_call()
        while True:
            yield from scanner.copy_until(self._write_text, *openers)
            scanner.record = []
            scanner.take(len(form.opener))
            yield from self._json_calls() if form.syntax == "json" else self._named_call()
            if scanner.record is None:
                for closer in re.findall(r"\]|<[^>]+>", form.closer):
                    yield from scanner.accept(closer)
            self._give_up_call()

    def _json_calls(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.accept("[")
        while (yield from scanner.accept("{")):
            yield from self._json_call()
            if scanner.record is not None or not (
                (yield from scanner.accept(",")) or (yield from scanner.accept(";"))
            ):
                return
            scanner.record = []

    def _json_call(self) -> Reading[None]:
        """Arguments stream once the name is known; any that come before it wait."""
        scanner = self._scanner
        named, waiting = False, "{}"
        while (yield from scanner.peek(skip=" \t\r\n,")) == '"':
            key = string_in((yield from scanner.read_json()))
            yield from scanner.accept(":")
            is_arguments = key in ("arguments", "parameters")
            if is_arguments and named and waiting and (yield from scanner.sees("{")):
                waiting = ""
                yield from scanner.copy_json(self._arguments)
                continue
            value = yield from scanner.read_json()
            if is_arguments and waiting:
                waiting = value if value.startswith("{") else string_in(value) or "{}"
            elif key == "name" and not named:
                name = string_in(value)
                # With no opener to show the intent, only a known name tells a call from an answer in JSON.
                if not name or not (self._format.opener or name in self._tools):
                    return
                self._announce(name)
                named = True
        if named:
            self._arguments(waiting)
            yield from scanner.accept("}")

    def _named_call(self) -> Reading[None]:
        scanner, form = self._scanner, self._format
        if not (yield from scanner.accept(form.before_name.strip())):
            return
        name = (yield from scanner.read_until(*">{[")).strip()
        if not name:
            return
        self._announce(name)
        if form.syntax == "gemma":
            yield from copy_gemma(scanner, self._arguments)
            return
        yield from scanner.copy_through(len, form.after_name.strip())
        if form.syntax == "xml" and not (yield from scanner.sees("{")):
            tool = self._tools.get(name)
            yield from copy_xml(scanner, self._arguments, tool.parameters if tool else {})
        else:
            yield from scanner.copy_json(self._arguments)

    def _harmony(self, stage: Stage) -> Reading[None]:
        """A reply is a row of messages, each with a header that names its channel and its recipient."""
        scanner = self._scanner
        if stage == "answer":
            yield from scanner.copy_through(self._write_text, *HARMONY_ENDS)
        while True:
            header = yield from scanner.read_until("<|message|>")
            scanner.take(len("<|message|>"))
            if recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header):
                self._announce(recipient[1])
                yield from scanner.copy_until(self._arguments, *HARMONY_ENDS)
            elif "analysis" in header:
                yield from self._think(*HARMONY_ENDS)
            else:
                yield from scanner.copy_until(self._write_text, *HARMONY_ENDS)
