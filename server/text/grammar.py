"""The llguidance grammar of a whole reply: reasoning, then a constrained answer or tool calls."""

import json
import re

from llguidance import LLTokenizer, regex_to_lark
from pydantic_core import from_json

from tailrace.server.text.parser import Expectation
from tailrace.server.text.request import Constraint, Json, RequestError, Tool
from tailrace.server.text.tokenizer import Tokenizer

# White space is fixed, since a model that may write any amount of it sometimes never stops.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
ANYTHING = "(?s:.*)"
TAUGHT_CALLS = 8  # a model that was never trained on tools may go on calling for ever


def json_grammar(schema: Json) -> Json:
    return {"json_schema": schema | {"x-guidance": JSON_STYLE}}


def answer_grammar(constraint: Constraint) -> Json:
    if constraint.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(constraint.regex)}/"}
    if constraint.choice is not None:
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in constraint.choice)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
    if constraint.grammar is not None:
        return {"lark_grammar": constraint.grammar}
    schema = constraint.json_schema
    if schema is None:
        return json_grammar({"type": "object"})
    return json_grammar(from_json(schema) if isinstance(schema, str) else schema)


def arguments_schema(tool: Tool) -> Json:
    """A tool gets no arguments but those it declares, unless its schema says more than that."""
    schema: Json = {"type": "object"} | (tool.parameters or {"properties": {}})
    closed = schema.keys() <= PLAIN_OBJECT and all(
        name in schema.get("properties", ()) for name in schema.get("required", ())
    )
    return schema | {"additionalProperties": False} if closed and "properties" in schema else schema


class GrammarWriter:
    def __init__(self, tokenizer: Tokenizer, guidance: LLTokenizer):
        self._tokenizer, self._guidance = tokenizer, guidance
        self._rules: list[str] = []
        self._grammars: list[Json] = []

    def write(self, answer: Json | None, expected: Expectation | None) -> str:
        if expected is None:
            return json.dumps({"grammars": [answer]})
        form, required = expected.format, expected.must_call
        lead = self._literal(form.answer_opener) if expected.stage == "start" else ""
        endings = [f"{lead} {self._embed(answer)}"] if answer and not required else []
        if expected.tools:
            calls = self._calls(expected)
            if required or answer:
                endings.append(f"{self._literal(form.opener)} {calls}")
            elif form.answer_opener or not form.opener:  # text and calls do not mix
                self._rules.append(f"ANSWER: /{'' if form.opener else '[^{[:space:]]'}{ANYTHING}/")
                endings += [f"{lead} ANSWER", f"{self._literal(form.opener)} {calls}"]
            else:
                self._rules.append(f"ANSWER: {self._without(form.opener)}")
                endings += ["ANSWER", f"{self._through('preamble', form.opener)} {calls}"]
        body = f"({' | '.join(endings)})"
        if form.thought and expected.stage != "answer":
            start, end = form.thought
            gap = "" if form.answer_opener else r"/\n{0,2}/"
            thought = f"{self._through('thought', end)} {gap}"
            body = (
                f"{thought} {body}"
                if expected.stage == "reasoning"
                else f"({self._literal(start)} {thought})? {body}"
            )
        top = {"lark_grammar": "\n".join([f"start: {body}", *self._rules])}
        return json.dumps({"grammars": [top, *self._grammars]})

    def _calls(self, expected: Expectation) -> str:
        """One or more calls, from just behind the first opener."""
        form = expected.format
        options = []
        for tool in expected.tools.values():
            schema = arguments_schema(tool) if expected.must_call or tool.strict else {"type": "object"}
            head = self._literal(form.before_name + tool.name + form.after_name)
            options.append(f"{head} {self._embed(json_grammar(schema))}")
        self._rules.append(f"call: ({' | '.join(options)}) {self._literal(form.closer)}")
        if form.separator is None or not expected.parallel_calls:
            return "call"
        more = "*" if form.native else f"{{0,{TAUGHT_CALLS - 1}}}"
        return f"call ({self._literal(form.separator + form.opener)} call){more}"

    def _embed(self, grammar: Json) -> str:
        name = f"part{len(self._grammars)}"
        self._grammars.append(grammar | {"name": name})
        return f"@{name}"

    def _special(self, text: str) -> int | None:
        token = self._tokenizer.added.get(text)
        return token if token is not None and self._guidance.is_special_token(token) else None

    def _literal(self, text: str) -> str:
        """Control tokens go by id, as no string in a grammar matches them."""
        pieces = filter(None, re.split(r"(<[^<>]+>|\[/?[A-Z_]+\])", text))
        return " ".join(
            json.dumps(piece) if (token := self._special(piece)) is None else f"<[{token}]>"
            for piece in pieces
        )

    def _without(self, marker: str) -> str:
        return f"/{ANYTHING}/ & ~/{ANYTHING}{escape(marker)}{ANYTHING}/"

    def _through(self, name: str, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        ending = self._literal(marker)
        if ending.startswith("<"):
            self._rules.append(f"{name.upper()}: {self._without(marker)}")
            return f"{name.upper()}? {ending}"
        self._rules.append(f"{name}[lazy]: /{ANYTHING}{escape(marker)}/")
        return name


def escape(text: str) -> str:
    return regex_to_lark(re.escape(text))


def reply_grammar(
    tokenizer: Tokenizer,
    constraint: Constraint | None,
    expected: Expectation | None,
    field: str,
) -> str | None:
    """None if the reply is free. A grammar that cannot be enforced is refused."""
    required = expected is not None and expected.must_call
    strict = expected is not None and any(tool.strict for tool in expected.tools.values())
    if not (constraint or required or strict):
        return None
    if required or not constraint:
        field = "tools"
    if tokenizer.guidance is None:
        raise RequestError(f"{field}: this model's tokenizer does not support constrained output.", field)
    try:
        answer = answer_grammar(constraint) if constraint else None
        return tokenizer.trials.passed(GrammarWriter(tokenizer, tokenizer.guidance).write(answer, expected))
    except (TypeError, ValueError) as error:  # TypeError: a schema's keyword has a value of the wrong type
        raise RequestError(f"{field}: cannot be enforced: {str(error)[:500]}", field) from error
