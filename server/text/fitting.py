"""Renders a conversation whole, with as little reshaping as its template needs.

To see what a template would drop, it is given a skeleton of the conversation, with a mark for each text.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tailrace.server.text import history
from tailrace.server.text.markup import HERMES, Markup, words
from tailrace.server.text.renderer import (
    QUESTION,
    TOOL,
    Renderer,
    TemplateFailure,
    mark,
    probe_call,
    probe_result,
    say,
)
from tailrace.server.text.request import Json
from tailrace.server.text.schemas import Declared, required_keys

# Each also does what those before it do.
AS_GIVEN, TOOLS, LATE_SYSTEM, TURNS, NO_SYSTEM, PLAIN_TEXT = LEVELS = range(6)
TAG = f"t{secrets.randbits(128)}t"  # goes before the name of a call whose turn has text as well
MARKS = re.compile(mark(r"\w+?"))


class Turn(NamedTuple):
    role: str
    has_text: bool
    has_reasoning: bool
    calls: int


def shape_of(messages: Iterable[Json]) -> tuple[Turn, ...]:
    return tuple(
        Turn(m["role"], bool(m["content"]), bool(m.get("reasoning_content")), len(m.get("tool_calls", ())))
        for m in messages
    )


def skeleton(shape: Iterable[Turn]) -> tuple[list[Json], set[str]]:
    """Also returns the marks that must be in the prompt. Reasoning is the template's to drop."""
    messages, marks = [], set[str]()
    for index, turn in enumerate(shape):
        message = say(turn.role, mark(index) * turn.has_text)
        if turn.has_reasoning:
            message["reasoning_content"] = mark("thought")
        labels = [f"{index}c{number}" for number in range(turn.calls)]
        message["tool_calls"] = [probe_call(label, {"a": mark(label)}) for label in labels]
        messages.append(message)
        marks.update(map(mark, [index] * turn.has_text + labels))
    return history.standardize(messages), marks


def tool_forms(tools: Sequence[Json]) -> Iterator[Sequence[Json]]:
    """Many templates read schemas themselves, and fail on valid ones that lack or add what they expect."""
    yield tools
    if tools:
        yield [reworded(tool, plain=False) for tool in tools]
        yield [reworded(tool, plain=True) for tool in tools]


def reworded(tool: Json, plain: bool) -> Json:
    function = tool["function"]
    schema = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    description = function.get("description") or ""
    if plain:  # the template sees one type for each parameter, and the model still sees all
        description = f"{description}\nParameters: {json.dumps(schema, ensure_ascii=False)}".lstrip()
        declared, required = Declared.by(schema), required_keys(schema)
        properties = {key: plain_parameter(declared.member(key)) for key in declared.keys}
        named = [key for key in properties if key in required]
        schema = {"type": "object", "properties": properties, "required": named}
    return tool | {"function": {"name": function["name"], "description": description, "parameters": schema}}


def plain_parameter(declared: Declared) -> Json:
    kinds = ("string", "array", "object", "number", "integer", "boolean")
    kind = next((kind for kind in kinds if kind in declared.types), "string")
    return {"type": kind, "description": ""}


class Fitter:
    def __init__(self, renderer: Renderer, markup: Markup):
        self._renderer, self._markup = renderer, markup
        self._level = lru_cache(64)(self._find_level)

        def shows(text: str, calls: int, *labels: str) -> bool:
            made = [probe_call(number, {"a": mark(f"value{number}")}) for number in range(calls)]
            results = [probe_result(call, mark("result")) for call in made]
            turns = [
                say("assistant", text, tool_calls=made),
                *results,
                say("assistant", "Done."),
                say("user", "More."),
            ]
            return not markup.taught and renderer.shows([QUESTION, *turns], *labels, tools=[TOOL])

        self._shows_calls = shows("", 1, "value0")
        self._shows_results = shows("", 1, "result")
        self._shows_two_calls = shows("", 2, "value0", "value1")
        self._shows_text_beside_calls = shows(mark("text"), 1, "text", "value0")

    def render(self, messages: list[Json], tools: Sequence[Json], variables: Json, **how: bool) -> str:
        """The messages are standardized. Raises TemplateFailure."""
        first, failures = self._level(shape_of(messages), bool(tools)), []
        for level in LEVELS[first:]:
            for form in tool_forms(tools):
                try:
                    return self._render(level, messages, form, variables=variables, **how)
                except TemplateFailure as failure:
                    failures.append(failure)
        raise failures[0]

    def _find_level(self, shape: tuple[Turn, ...], has_tools: bool) -> int:
        messages, marks = skeleton(shape)
        marks |= {mark("tool")} if has_tools else set()
        first = TOOLS if has_tools and self._markup.taught else AS_GIVEN
        for level in LEVELS[first:]:
            try:
                text = self._render(level, messages, [TOOL] * has_tools)
            except TemplateFailure:
                continue
            if marks <= set(MARKS.findall(text)):
                return level
        return first

    def _render(self, level: int, messages: list[Json], tools: Sequence[Json], **how: Any) -> str:
        if level == AS_GIVEN:
            return self._renderer.render(messages, tools, **how)
        if tools and self._markup.taught:
            messages, tools = history.explain_tools(messages, tools), ()
        messages = self._fit_calls(list(history.adopt_stray_results(messages)), level == PLAIN_TEXT)
        if level >= LATE_SYSTEM:
            messages = list(history.system_to_user(messages, leading_too=level >= NO_SYSTEM))
        messages = list(history.join_neighbours(messages, "system"))
        if level >= TURNS:
            messages = list(history.take_turns(messages))
        texts: list[str] = []
        if not self._shows_text_beside_calls:
            messages = [tag_text(message, texts) for message in messages]
        text = self._renderer.render(messages, tools, **how)
        return self._splice(text, texts).replace(history.FILLER, "")

    def _fit_calls(self, messages: list[Json], as_text: bool) -> list[Json]:
        if as_text or not self._shows_results:
            messages = list(history.spell_out_results(messages))
        if as_text or not self._shows_calls:
            return list(
                history.spell_out_calls(messages, HERMES if self._shows_calls else self._markup.calls)
            )
        return messages if self._shows_two_calls else list(history.separate_calls(messages))

    def _splice(self, prompt: str, texts: list[str]) -> str:
        """Puts each text before its call, where the model wrote it. A result may repeat the tagged name."""
        start, end = self._markup.preamble
        anchor = " to=functions." if start else words(self._markup.calls.head)[0]
        pieces, waiting = re.split(rf"{TAG}(\d+)t", prompt), dict(enumerate(texts))
        for place in range(1, len(pieces), 2):
            before, found, after = pieces[place - 1].rpartition(anchor)
            if found and (text := waiting.pop(int(pieces[place]), None)):
                pieces[place - 1] = f"{before}{start}{text}{end}{found}{after}"
        return "".join(pieces[::2])


def tag_text(message: Json, texts: list[str]) -> Json:
    """Takes the text out of a turn with calls, and leaves its number in the first call's name."""
    if not (message["content"] and "tool_calls" in message):
        return message
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": f"{TAG}{len(texts)}t{first['function']['name']}"}
    texts.append(message["content"])
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
