"""The llguidance grammar of a whole reply: reasoning, then a constrained answer or tool calls."""

import json
import time
from dataclasses import replace

from llguidance import regex_to_lark
from pydantic_core import from_json

from tailrace.server.text.argument_grammar import ArgumentGrammar
from tailrace.server.text.enforcing import (
    closed,
    json_grammar,
    outline,
    without_dead_ends,
    without_look_arounds,
)
from tailrace.server.text.lark import ANYTHING, Lark, one_of
from tailrace.server.text.parser import ReplySpec
from tailrace.server.text.request import Constraint, Json, RequestError, Tool
from tailrace.server.text.sandbox import CheckedGrammar
from tailrace.server.text.tokenizer import Tokenizer

TAUGHT_CALLS = 8  # a model that was never trained on tools may go on calling for ever
SEARCH_SECONDS = 5  # for finding the parts of a grammar that cannot be enforced
UNFIT = (
    TypeError,
    ValueError,
    RecursionError,
    TimeoutError,
)  # TypeError: a keyword has a value of the wrong type


def lark_of(constraint: Constraint) -> str | None:
    """None if it asks for JSON."""
    if constraint.regex is not None:
        return f"start: /{regex_to_lark(constraint.regex)}/"
    if constraint.choice is not None:
        choices = one_of(json.dumps(text, ensure_ascii=False) for text in constraint.choice)
        return f"start: CHOICE\nCHOICE: {choices}"
    return constraint.grammar


def write_calls(lark: Lark, spec: ReplySpec) -> str:
    """One or more calls, from just behind the first opener."""
    syntax = spec.markup.calls
    arguments = ArgumentGrammar(lark, syntax.arguments)
    options = []
    for tool in spec.tools.values():
        if tool.input_form and (grammar := lark_of(tool.input_form)):
            rule = arguments.following(grammar)
        elif tool.strict or spec.must_call:
            rule = arguments.fitting(closed(tool.parameters), lenient=not tool.strict)
        else:
            rule = arguments.anything()
        options.append(f"{lark.literal(tool.name + syntax.middle)} {rule}")
    call = lark.define("call", one_of(options))
    more = ""
    if syntax.between is not None and spec.parallel_calls:
        times = f"{{0,{TAUGHT_CALLS - 1}}}" if spec.markup.taught else "*"
        more = f"({lark.literal(syntax.between)} {call}){times}"
    head = syntax.head.removeprefix("".join(syntax.openers[:1]))
    return lark.define("calls", f"{lark.literal(head)} {call} {more} {lark.literal(syntax.tail)}")


def write_reply(lark: Lark, answer: Json | None, spec: ReplySpec) -> str:
    markup, openers = spec.markup, spec.markup.calls.openers
    header = lark.literal(markup.final_header) if spec.stage != "continuation" else ""
    endings = [f"{header} {lark.embed(answer)}"] if answer and not spec.must_call else []
    if spec.tools:
        calls, opener = write_calls(lark, spec), lark.literal("".join(openers[:1]))
        if spec.must_call or answer:
            endings.append(f"{opener} {calls}")
        elif markup.final_header or not openers:  # text and calls do not mix
            text = f"/{ANYTHING}/" if openers else f"/[^{{[:space:]]{ANYTHING}/"
            endings += [f"{header} {text}", f"{opener} {calls}"]
        else:
            endings += [lark.text_without(*openers), f"{lark.text_through(openers[0], openers[1:])} {calls}"]
    body = one_of(endings)
    if spec.stage == "reasoning" or (spec.stage == "start" and markup.thinks):
        gap = "" if markup.final_header else r"/\n{0,2}/"
        thought = f"{lark.text_through(markup.thought.end)} {gap}"
        body = (
            f"{thought} {body}"
            if spec.stage == "reasoning"
            else f"({lark.literal(markup.thought.start)} {thought})? {body}"
        )
    return lark.finish(body)


class GrammarWriter:
    """For one request."""

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer, self._compile = tokenizer, tokenizer.sandbox.check
        self._deadline = time.monotonic() + SEARCH_SECONDS

    def write(
        self, constraint: Constraint | None, spec: ReplySpec | None, field: str
    ) -> CheckedGrammar | None:
        """None if the reply is free. What has to be enforced, and cannot be, is refused."""
        must_call, tools = (spec.must_call, spec.tools.values()) if spec else (False, ())
        if not (constraint or must_call or any(tool.strict or tool.input_form for tool in tools)):
            return None
        if must_call or not constraint:
            field = "tools"
        if self._tokenizer.guidance is None:
            raise RequestError(f"{field}: this model's tokenizer does not support constrained output.", field)
        try:
            answer = self._answer(constraint) if constraint else None
            if spec is None or not (spec.tools or spec.markup.thinks or spec.stage == "reasoning"):
                return self._compile(json.dumps({"grammars": [answer]}))
            spec = replace(spec, tools={tool.name: self._prepared(tool, must_call) for tool in tools})
            try:
                return self._reply(answer, spec)
            except UNFIT:
                fit = {name: self._enforceable(tool, spec) for name, tool in spec.tools.items()}
                return self._reply(answer, replace(spec, tools=fit))
        except RequestError:
            raise
        except UNFIT as error:
            raise RequestError(f"{field}: cannot be enforced: {str(error)[:500]}", field) from error

    def _reply(self, answer: Json | None, spec: ReplySpec) -> CheckedGrammar:
        return self._compile(write_reply(Lark(self._tokenizer), answer, spec))

    def _answer(self, constraint: Constraint) -> Json:
        if (lark := lark_of(constraint)) is not None:
            return {"lark_grammar": lark}
        schema = {"type": "object"} if constraint.json_schema is None else constraint.json_schema
        return json_grammar(
            without_dead_ends(from_json(schema) if isinstance(schema, str) else schema, self._compiles)
        )

    def _prepared(self, tool: Tool, must_call: bool) -> Tool:
        if not (tool.strict or must_call):
            return tool
        schema = tool.parameters if tool.strict else without_look_arounds(tool.parameters)
        return replace(tool, parameters=without_dead_ends(schema, self._compiles))

    def _enforceable(self, tool: Tool, spec: ReplySpec) -> Tool:
        """Of a tool that is not strict, at least the names and types of its arguments are enforced."""
        promised = tool.strict or tool.input_form
        if not (promised or spec.must_call):
            return tool
        if time.monotonic() > self._deadline:
            return tool if promised else replace(tool, parameters=outline(tool.parameters))
        try:
            self._reply(None, replace(spec, tools={tool.name: tool}))
        except UNFIT as error:
            if promised:
                raise RequestError(
                    f"tools: {tool.name} cannot be enforced: {str(error)[:500]}", "tools"
                ) from error
            return replace(tool, parameters=outline(tool.parameters))
        return tool

    def _compiles(self, grammar: Json) -> bool:
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"its patternProperties take more than {SEARCH_SECONDS} s to check")
        try:
            self._compile(json.dumps({"grammars": [grammar]}))
        except ValueError:
            return False
        return True
