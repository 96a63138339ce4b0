"""Builds one of llguidance's Lark grammars, in which markup may be control tokens or plain text."""

import json
import re
from collections.abc import Iterable

from llguidance import regex_to_lark

from tailrace.server.text import limits
from tailrace.server.text.markup import CALL_ID, MARKER
from tailrace.server.text.request import Json
from tailrace.server.text.tokenizer import Tokenizer

ANYTHING = "(?s:.*)"
MOST_WRITTEN = 4 * limits.GRAMMAR_BYTES


def escape(text: str) -> str:
    return regex_to_lark(re.escape(text))


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self._written = 0
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._grammars: dict[str, Json] = {}

    def finish(self, start: str) -> str:
        top = {
            "lark_grammar": "\n".join(
                f"{name}: {body}" for name, body in ({"start": start} | self._rules).items()
            )
        }
        return json.dumps({"grammars": [top, *self._grammars.values()]})

    def define(self, name: str, body: str) -> str:
        self._rules[name] = self._count(body)
        return name

    def name(self, prefix: str, body: str, attributes: str = "") -> str:
        """A rule, or a terminal if the prefix is in capitals."""
        name = self._names.setdefault((prefix, body), f"{prefix}{len(self._names)}")
        self.define(name + attributes, body)
        return name

    def embed(self, grammar: Json) -> str:
        named = grammar | {"name": f"part{len(self._grammars)}"}
        return "@" + self._grammars.setdefault(self._count(json.dumps(grammar)), named)["name"]

    def _count(self, text: str) -> str:
        """Repeats count too, since references can make a small schema take for ever to write."""
        self._written += len(text)
        if self._written > MOST_WRITTEN:
            raise ValueError(f"it is larger than the limit of {limits.GRAMMAR_BYTES} bytes")
        return text

    def literal(self, text: str) -> str:
        """In small pieces, since the lexer never goes back to the shorter of two that start alike."""
        parts = []
        for piece in re.findall(rf"{MARKER.pattern}|\w+|.", text, re.DOTALL):
            if (token := self._control(piece)) is not None:  # no string in a grammar matches one
                parts.append(f"<[{token}]>")
            else:
                parts.append(
                    "/[A-Za-z0-9]{9}/" if piece == CALL_ID else json.dumps(piece, ensure_ascii=False)
                )
        return " ".join(parts)

    def text_without(self, *markers: str) -> str:
        return self.name("TEXT", f"/{ANYTHING}/{self._excluding(markers)}") + "?"

    def text_through(self, marker: str, without: Iterable[str] = ()) -> str:
        """Any text, up to and including the first `marker`."""
        controls = (match for match in MARKER.finditer(marker) if self._control(match[0]) is not None)
        if control := next(controls, None):
            return f"{self.text_without(control[0], *without)} {self.literal(marker[control.start() :])}"
        ending = self.name("ENDING", f"/{ANYTHING}{escape(marker)}/{self._excluding(without)}")
        return self.name("through", ending, "[lazy]")

    def _excluding(self, markers: Iterable[str]) -> str:
        return "".join(f" & ~/{ANYTHING}{escape(marker)}{ANYTHING}/" for marker in markers)

    def _control(self, text: str) -> int | None:
        token, guidance = self._tokenizer.added.get(text), self._tokenizer.guidance
        return token if token is not None and guidance and guidance.is_special_token(token) else None
