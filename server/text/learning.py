"""Learns a model's markup by having its chat template render replies whose parts are known."""

import json
import operator
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tailrace.server.text.markup import (
    ANSWERS,
    CALL_ID,
    HARMONY,
    HERMES,
    MARKER,
    PYTHON_TAG,
    THOUGHTS,
    ArgumentSyntax,
    CallSyntax,
    Enclosure,
    Markup,
    json_list,
    tagged_json,
)
from tailrace.server.text.parser import ReplySpec, parse_whole
from tailrace.server.text.renderer import QUESTION, TOOL, Renderer, mark, probe_call, say
from tailrace.server.text.request import Json, Tool

TEXT, THOUGHT = mark("text"), mark("thought")
STRINGS = {mark("key2"): mark("value2"), mark("key1"): mark("value1")}  # not in alphabetical order
NUMBER = 918273
SAMPLE = {"text": "a b", "number": 1.5, "list": [1]}


def pieces(text: str) -> list[str]:
    """Markers, and single characters."""
    return re.findall(f"{MARKER.pattern}|.", text, re.DOTALL)


def common_length(first: list[str], second: list[str]) -> int:
    return len(list(takewhile(bool, map(operator.eq, first, second))))


def without_common_start(text: str, other: str) -> str:
    own = pieces(text)
    return "".join(own[common_length(own, pieces(other)) :])


def without_common_end(text: str, other: str) -> str:
    own = pieces(text)
    return "".join(own[: len(own) - common_length(own[::-1], pieces(other)[::-1])])


def between(text: str, *marks: str) -> list[str]:
    """The text before, between and behind the marks. Raises ValueError if one is missing."""
    parts = []
    for wanted in marks:
        before, text = text.split(wanted, 1)
        parts.append(before)
    return [*parts, text]


class Learner:
    def __init__(self, renderer: Renderer, thinking_on: Json, vocabulary: Collection[str]):
        """`vocabulary` holds the tokenizer's added tokens."""
        self._renderer, self._thinking_on, self._vocabulary = renderer, thinking_on, vocabulary
        self._turn_start, _, self._turn_end = self._turn(TEXT).partition(TEXT)
        self._call_end = ""
        self.markup = self._learn()
        # The tokens by which the model was trained to end its turn, which not every checkpoint lists as EOS.
        ends = {marker for end in (self._turn_end, self._call_end) for marker in MARKER.findall(end)[:1]}
        inner = f"{self.markup.calls.head} {self.markup.calls.tail} {self.markup.other_text}"
        self.turn_ends = sorted(end for end in ends if end not in inner)

    def _learn(self) -> Markup:
        if self._turn_start.endswith(HARMONY.final_header):
            self._call_end = "<|call|>"
            return HARMONY
        prompts = "".join(
            self._renderer.probe([QUESTION], variables=variables) for variables in ({}, self._thinking_on)
        )
        thought = self._rendered_thought() or self._mentioned_thought(prompts)
        calls = None
        if self._renderer.tools_variable:
            writes_calls = mark("value1") in self._turn(tool_calls=[probe_call(0, STRINGS)])
            calls = self._rendered_calls(thought) if writes_calls else self._explained_calls()
        return Markup(
            calls or HERMES,
            thought or THOUGHTS[0],
            thinks=thought is not None,
            taught=calls is None,
            answer=next((pair for pair in ANSWERS if thought and pair.start in prompts), None),
            other_markers=(PYTHON_TAG,) if calls and not calls.openers else (),
        )

    def _turn(self, content: str = "", variables: Json | None = None, **more: Any) -> str:
        """What follows the user's question."""
        messages = [QUESTION, say("assistant", content, **more)]
        text = self._renderer.probe(messages, tools=[TOOL], variables=variables, add_generation_prompt=False)
        return text.rpartition(QUESTION["content"])[2]

    def _rendered_thought(self) -> Enclosure | None:
        turn = "".join(
            self._turn(TEXT, self._thinking_on, reasoning_content=THOUGHT, **more)
            for more in ({}, {"tool_calls": [probe_call(0, {})]})  # some keep it only on the way to a call
        )
        match = re.search(rf"((?:{MARKER.pattern})\w*)\s*{THOUGHT}\s*({MARKER.pattern})", turn)
        return (
            Enclosure(*match.groups())
            if match and re.search("think|thought|reason", match[1], re.I)
            else None
        )

    def _mentioned_thought(self, prompts: str) -> Enclosure | None:
        places = (prompts, self._vocabulary)
        return next(
            (pair for place in places for pair in THOUGHTS if pair.end in place or pair.start in place), None
        )

    def _calls(self, *arguments: Json, thought: Enclosure | None) -> str:
        """The template's own writing of these calls, without the start and the end of the turn."""
        calls = [probe_call(number, given) for number, given in enumerate(arguments)]
        text = without_common_start(self._turn(tool_calls=calls), self._turn_start)
        for call in calls:
            text = text.replace(self._renderer.call_id(call["id"]), CALL_ID)
        if thought:
            text = text.rpartition(thought.end)[2]
        text, turn_end = text.strip(), self._turn_end.strip()
        if (shorter := without_common_end(text, turn_end)) != text or not turn_end:
            return shorter.rstrip()
        *rest, last = pieces(text) or [""]  # a turn that calls ends in a way of its own
        if MARKER.fullmatch(last):
            self._call_end = last
            return "".join(rest).rstrip()
        return text

    def _rendered_calls(self, thought: Enclosure | None) -> CallSyntax | None:
        """Counts only if the parser then reads the template's own calls back."""
        try:
            syntax = self._derive(thought)
        except ValueError:
            return None
        count = 1 if syntax.between is None else 2
        names = [mark(f"name{number}") for number in range(count)]
        spec = ReplySpec(Markup(syntax, THOUGHTS[0]), "answer", {name: Tool(name) for name in names})
        said = self._calls(*[SAMPLE] * count, thought=thought).replace(CALL_ID, "id")
        calls = [text if kind != "arguments" else json.loads(text) for kind, text in parse_whole(spec, said)]
        return syntax if calls == [part for name in names for part in (name, SAMPLE)] else None

    def _derive(self, thought: Enclosure | None) -> CallSyntax:
        one = self._calls(STRINGS, thought=thought)
        sorts_keys = one.find(mark("key1")) < one.find(mark("key2"))
        marks = [
            part for pair in (sorted(STRINGS.items()) if sorts_keys else STRINGS.items()) for part in pair
        ]
        head, to_key, to_string, to_next_key, _, to_end = between(one, mark("name0"), *marks)
        numbered = self._calls({mark("key1"): NUMBER}, thought=thought)
        to_number = between(numbered, mark("key1"), str(NUMBER))[1]
        arguments, before, after = argument_syntax(to_string, to_number, to_next_key)
        if not (to_key.endswith(before) and to_end.startswith(after.rstrip())):
            raise ValueError("The arguments are not enclosed as they are separated.")
        two = self._calls(STRINGS, STRINGS, thought=thought)
        gap = between(two, marks[-1], mark("name1"))[1].removeprefix(after) if mark("name1") in two else None
        tail = to_end[len(after) :]
        return CallSyntax(
            head, to_key.removesuffix(before), tail, gap, replace(arguments, sorts_keys=sorts_keys)
        )

    def _explained_calls(self) -> CallSyntax | None:
        """A template that never writes a call may still tell the model how to, in JSON."""
        plain, told = self._renderer.probe([QUESTION]), self._renderer.probe([QUESTION], tools=[TOOL])
        added = set(MARKER.findall(told)) - set(MARKER.findall(plain))
        markers = sorted((marker for marker in added if "call" in marker.lower()), key=len)
        if not markers or "json" not in told.lower():
            return None
        end = next((marker for marker in markers if marker.replace("/", "") == markers[0] != marker), None)
        return tagged_json(markers[0], end) if end else json_list(markers[0])


def argument_syntax(to_string: str, to_number: str, to_next_key: str) -> tuple[ArgumentSyntax, str, str]:
    """From what leads from a key to a string and to a number, and from a string to the next key.

    Also returns what precedes the first key and follows the last string.
    """
    quote = to_string.removeprefix(to_number)
    if re.fullmatch(r'":\s*', to_number) and quote == '"':
        return ArgumentSyntax(), '{"', '"}'
    string, value = Enclosure(to_string, quote), Enclosure(to_number, "")
    separator = to_next_key.removeprefix(quote)
    if to_number.strip() == "=" and quote in ("'", '"'):
        return ArgumentSyntax("python", Enclosure("(", ")"), separator, "", string, value), "(", f"{quote})"
    if to_number.strip() == ":" and MARKER.fullmatch(quote):
        return (
            ArgumentSyntax("bare_keys", Enclosure("{", "}"), separator, "", string, value),
            "{",
            quote + "}",
        )
    if not (tags := re.fullmatch(r"(\s*<[^<>]+>\s*)(<.+)", to_next_key, re.DOTALL)):
        raise ValueError("The arguments are in no known syntax.")
    end, before_key = tags.groups()
    string, value = Enclosure(to_string, end), Enclosure(to_number, end)
    return ArgumentSyntax("tags", Enclosure("", ""), "", before_key, string, value), before_key, end
