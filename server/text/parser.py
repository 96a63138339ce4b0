"""Splits a reply into reasoning, text and tool calls while it streams."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

from tailrace.server.text.arguments import ArgumentReader, quote, string_in
from tailrace.server.text.markup import HARMONY_ENDS, MARKER, Markup, words
from tailrace.server.text.request import Tool
from tailrace.server.text.scanner import EndOfText, Reading, Scanner, Sink, discard
from tailrace.server.text.schemas import UNDECLARED, Declared

Kind = Literal["text", "reasoning", "call", "arguments"]  # the text of a "call" is the tool's name
Stage = Literal["start", "reasoning", "answer", "continuation"]
Emit = Callable[[Kind, str], object]


@dataclass(frozen=True)
class ReplySpec:
    """What a reply may hold."""

    markup: Markup
    stage: Stage  # how far into the reply the prompt has already led
    tools: Mapping[str, Tool]
    must_call: bool = False
    parallel_calls: bool = True
    verbatim: bool = False  # a grammar binds the answer, so nothing within it is markup
    controls: frozenset[str] = frozenset()  # the markers that are special tokens, and so never text

    @cached_property
    def declared(self) -> dict[str, Declared]:
        return {name: Declared.by(tool.parameters) for name, tool in self.tools.items()}


class Parser:
    """Reasoning comes first, and then text and calls in any order."""

    def __init__(self, spec: ReplySpec, emit: Emit):
        self._spec, self._emit = spec, emit
        self._calls, self._thought = spec.markup.calls, spec.markup.thought
        self._openers = self._calls.openers if spec.tools else ()
        self._scanner = Scanner()
        # Beside enforced calls, text could only be a call that max_tokens cut short.
        self._write_text: Sink = discard if spec.must_call else partial(self._write, "text")
        self._space = ""  # held back, and dropped if markup comes next
        self._after_markup = spec.stage == "reasoning"
        self.reasoning = False
        self._reading = self._to_the_end()

    def feed(self, text: str) -> None:
        self._scanner.text += text
        next(self._reading, None)

    def finish(self, cut: bool = False) -> None:
        self._scanner.ended, self._scanner.cut = True, cut
        next(self._reading, None)

    def _to_the_end(self) -> Reading[None]:
        with suppress(EndOfText):
            yield from self._reply()
        self._give_up_call()
        if not self.reasoning:
            self._emit("text", self._space)

    def _write(self, kind: Kind, text: str) -> None:
        if self._after_markup:
            text = text.lstrip()
            self._after_markup = not text
        # Where no call can follow, white space goes out at once, and so meets the stop strings at once.
        body = text.rstrip() if self._spec.tools or self.reasoning else text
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
        text, self._scanner.record = "".join(self._scanner.record or ()), None
        self._write_text(MARKER.sub(lambda match: "" if match[0] in self._spec.controls else match[0], text))

    def _arguments(self, name: str, scanner: Scanner) -> Reading[None]:
        tool = self._spec.tools.get(name)
        enforced = self._spec.must_call or (tool is not None and (tool.strict or tool.input_form is not None))
        reader = ArgumentReader(scanner, partial(self._emit, "arguments"), self._calls)
        return reader.read(self._spec.declared.get(name, UNDECLARED), forgiving=not enforced)

    def _reply(self) -> Reading[None]:
        scanner, spec, (start, end) = self._scanner, self._spec, self._thought
        answer_end: tuple[str, ...] = ()
        if spec.stage != "continuation":
            yield from self._thoughts()
            if spec.markup.answer and self._after_markup and not spec.verbatim:
                answer_end = spec.markup.answer[1:] * (yield from scanner.accept(spec.markup.answer.start))
        if spec.tools and not self._openers:
            scanner.record = []
            yield from scanner.accept_each(spec.markup.other_markers)
            yield from self._json_calls()
            self._give_up_call()
        if spec.verbatim and not (self._openers and (yield from scanner.sees(self._openers[0]))):
            yield from scanner.copy_until(self._write_text)
        strays = {*spec.controls, *answer_end, *((end,) * spec.markup.thinks)}
        # A special token shows that the model means to think again, and is not just quoting the marker.
        thinks_again = words(start)[0] if words(start)[0] in spec.controls else None
        while True:
            found = yield from scanner.copy_until(self._write_text, *self._openers, *sorted(strays))
            if found in self._openers:
                yield from self._run_of_calls()
            elif found == thinks_again and (yield from scanner.accept(start)):
                yield from self._think()
            else:
                scanner.take(len(found))

    def _thoughts(self) -> Reading[None]:
        """A grammar allows one. Left free, SmolLM3 writes several, and Gemma an end without a start."""
        scanner, spec, (start, end) = self._scanner, self._spec, self._thought
        if spec.stage == "reasoning" or (
            spec.stage == "start" and spec.markup.thinks and (yield from scanner.accept(start))
        ):
            yield from self._think()
        while not spec.verbatim:
            if (yield from scanner.accept(start)):
                yield from self._think()
            elif (yield from scanner.accept(end)):
                self._markup()
            else:
                return

    def _think(self) -> Reading[None]:
        """A call within a thought is a draft if the thought is closed, and meant if the reply ends first."""
        scanner, end, write = self._scanner, self._thought.end, partial(self._write, "reasoning")
        self._markup()
        self.reasoning = True
        if (yield from scanner.copy_until(write, end, *self._openers)) != end:
            held: list[str] = []
            try:
                yield from scanner.copy_until(held.append, end)
            except EndOfText:
                self._end_in_thought("".join(held))
                raise
            write("".join(held))
        scanner.take(len(end))
        self.reasoning = False
        self._markup()

    def _end_in_thought(self, text: str) -> None:
        parts = [] if self._scanner.cut else parse_whole(replace(self._spec, stage="continuation"), text)
        first = next((index for index, (kind, _) in enumerate(parts) if kind == "call"), None)
        self._write("reasoning", text if first is None else "".join(text for _, text in parts[:first]))
        for kind, part in () if first is None else parts[first:]:
            self._emit(kind, part)

    def _run_of_calls(self) -> Reading[None]:
        scanner, calls = self._scanner, self._calls
        scanner.record = []
        if calls.name_key:
            yield from scanner.accept_each(calls.openers)
            yield from self._json_calls()
        else:
            yield from self._named_calls()
        if scanner.record is None:
            closers = words(calls.tail)
            yield from scanner.accept_each(
                ["]", *filter(MARKER.fullmatch, closers)] if calls.name_key else closers
            )
        self._give_up_call()

    def _json_calls(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.accept("[")
        while (yield from scanner.accept("{")):
            yield from self._json_call()
            if scanner.record is not None:
                return
            yield from scanner.accept_each(",;")
            if (yield from scanner.sees("{")):
                scanner.record = []

    def _json_call(self) -> Reading[None]:
        """Arguments stream once the name is known; any that come before it wait."""
        scanner, calls = self._scanner, self._calls
        name, waiting = "", ""
        while (yield from scanner.peek(skip=" \t\r\n,")) == '"':
            key = string_in((yield from scanner.read_json()))
            yield from scanner.accept(":")
            is_arguments = key in ("arguments", "parameters") or quote(key) in calls.middle
            if is_arguments and name and not waiting and (yield from scanner.peek()) in '{"':
                waiting = " "
                yield from self._arguments(name, scanner)
                continue
            value = yield from scanner.read_json()
            if is_arguments and not name:
                waiting = value
            elif key in ("name", calls.name_key) and not name:
                # With no opener to show the intent, only a known name tells a call from an answer in JSON.
                if not (name := string_in(value)) or not (self._openers or name in self._spec.tools):
                    return
                self._announce(name)
                next(self._arguments(name, Scanner(waiting)), None)
        if name:
            yield from scanner.accept("}")

    def _named_calls(self) -> Reading[None]:
        scanner, calls = self._scanner, self._calls
        lead = calls.head
        while True:
            missing = yield from scanner.accept_each(words(lead))
            name = yield from scanner.read_word()
            if name not in self._spec.tools and (
                missing or not name or not (yield from self._sees_arguments())
            ):
                return
            self._announce(name)
            yield from scanner.accept_each(words(calls.middle))
            yield from self._arguments(name, scanner)
            # A next call that has an opener of its own is found as the first one was.
            if calls.between is None or any(opener in calls.between for opener in calls.openers):
                return
            lead = calls.between
            if (yield from self._sees_any(words(calls.tail)[:1])):
                return
            scanner.record = []

    def _sees_arguments(self) -> Reading[bool]:
        calls, own = self._calls, self._calls.arguments
        ahead = (calls.middle, own.brackets.start, own.before_key, calls.tail)
        return self._sees_any([word for text in ahead for word in words(text)[:1]])

    def _sees_any(self, literals: list[str]) -> Reading[bool]:
        for literal in literals:
            if (yield from self._scanner.sees(literal)):
                return True
        return False


class HarmonyParser(Parser):
    """gpt-oss's reply is a row of messages, each with a header that names its channel and its recipient."""

    def _reply(self) -> Reading[None]:
        scanner = self._scanner
        if self._spec.stage == "continuation":
            yield from scanner.copy_through(self._write_text, *HARMONY_ENDS)
        while True:
            header = yield from self._header()
            recipient = re.search(r"to=(functions\.)?([\w.:-]+)", header)
            name = recipient[2] if recipient else "assistant"
            if name in self._spec.tools or (recipient and recipient[1] and self._spec.tools):
                yield from self._call(name)
            elif "analysis" in header and name == "assistant":
                self._markup()
                self.reasoning = True
                yield from scanner.copy_until(partial(self._write, "reasoning"), *HARMONY_ENDS)
                self.reasoning = False
                self._markup()
            else:  # also what is meant for a tool that nobody offered, or the reply would be empty
                yield from scanner.copy_until(self._write_text, *HARMONY_ENDS)

    def _header(self) -> Reading[str]:
        pieces: list[str] = []
        try:
            yield from self._scanner.copy_through(pieces.append, "<|message|>")
        except EndOfText:
            if not self._scanner.cut:  # it has answered without a whole header
                self._write_text(
                    re.sub(r"<\|\w+\|>(assistant|analysis|commentary|final)?", "", "".join(pieces))
                )
            raise
        return "".join(pieces)

    def _call(self, name: str) -> Reading[None]:
        scanner = self._scanner
        self._announce(name)
        if (yield from scanner.sees("{")):
            yield from self._arguments(name, scanner)
            yield from scanner.copy_until(discard, *HARMONY_ENDS)
            return
        pieces: list[str] = []
        with suppress(EndOfText):
            yield from scanner.copy_until(pieces.append, *HARMONY_ENDS)
        if text := "".join(pieces):  # free text is the tool's first argument
            key = next(iter(self._spec.declared.get(name, UNDECLARED).keys), "input")
            self._emit("arguments", f"{{{quote(key)}: {quote(text)}}}")


def new_parser(spec: ReplySpec, emit: Emit) -> Parser:
    return (HarmonyParser if spec.markup.final_header else Parser)(spec, emit)


def parse_whole(spec: ReplySpec, text: str) -> list[tuple[Kind, str]]:
    parts: list[tuple[Kind, list[str]]] = []

    def emit(kind: Kind, text: str) -> None:
        if text and (kind == "call" or not parts or parts[-1][0] != kind):
            parts.append((kind, []))
        if text:
            parts[-1][1].append(text)

    parser = new_parser(spec, emit)
    parser.feed(text)
    parser.finish()
    return [(kind, "".join(pieces)) for kind, pieces in parts]
