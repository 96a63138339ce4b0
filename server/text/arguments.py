"""Turns a call's arguments into JSON as they stream, each of its declared type however it was spelled."""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from pydantic_core import from_json

from tailrace.server.text.markup import CallSyntax, words
from tailrace.server.text.scanner import EndOfText, Reading, Scanner, Sink, discard
from tailrace.server.text.schemas import UNDECLARED, Declared, type_of

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
TRUTHS = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}
BRACKETS = {"{": "}", "[": "]", "(": ")"}
ESCAPE = re.compile(r"""\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})""")
DEEPEST = 32  # anything deeper has to be JSON, since each level is a generator
WATCHED_KEYS = 64


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def string_in(source: str) -> str:
    """The value of a JSON string. Anything else is empty."""
    with suppress(ValueError):
        if isinstance(value := from_json(source), str):
            return value
    return ""


class ArgumentReader:
    """Reads JSON, Python's literals and bare keys alike. What the model leaves open at its end is closed."""

    def __init__(self, scanner: Scanner, sink: Sink, syntax: CallSyntax, depth: int = 0):
        self._scanner, self._sink, self._syntax, self._depth = scanner, sink, syntax, depth
        own = syntax.arguments
        self._quotes = ('"', "'", *((own.string.end,) if own.kind == "bare_keys" else ()))

    def read(self, declared: Declared, forgiving: bool = True) -> Reading[None]:
        """Writes nothing if there are no arguments. Unless `forgiving`, only its end tag ends a value."""
        scanner = self._scanner
        in_parentheses = yield from scanner.accept("(")
        if (yield from scanner.accept("{")):
            yield from self._object(declared, "}")
            yield from scanner.accept_each(")" * in_parentheses)
        elif in_parentheses:
            yield from self._object(declared, ")")
        elif self._syntax.arguments.kind == "tags":
            yield from self._tags(declared, forgiving)
        elif (yield from scanner.sees('"')):  # JSON within a string
            self._sink(self.spelled(string_in((yield from scanner.read_json())), declared) or "")

    def spelled(self, text: str, declared: Declared) -> str | None:
        """The object or array that is all of `text`."""
        scanner, pieces = Scanner(text), list[str]()
        if text.lstrip()[:1] not in BRACKETS:
            return None
        with suppress(EndOfText):
            next(ArgumentReader(scanner, pieces.append, self._syntax, self._depth + 1)._value(declared), None)
        return None if scanner.text.strip() else "".join(pieces)

    def _peek(self, skip: str = " \t\r\n") -> Reading[str]:
        return (yield from self._until_the_end(self._scanner.peek(skip)))

    def _copy_until(self, sink: Sink, *ends: str) -> Reading[str]:
        return (yield from self._until_the_end(self._scanner.copy_until(sink, *ends)))

    def _until_the_end(self, reading: Reading[str | None]) -> Reading[str]:
        """Empty where the model has ended its reply."""
        try:
            return (yield from reading) or ""
        except EndOfText:
            if self._scanner.cut:
                raise
            return ""

    def _collect(self, read: Callable[[], Reading[None]]) -> Reading[str]:
        sink, pieces = self._sink, list[str]()
        self._sink = pieces.append
        try:
            yield from read()
        finally:
            self._sink = sink
        return "".join(pieces)

    def _accept_quote(self) -> Reading[str]:
        for mark in self._quotes:
            if (yield from self._scanner.accept(mark)):
                return mark
        return ""

    def _goes_on(self, closer: str) -> Reading[bool]:
        """Whether another member or item follows. Markup, or the wrong bracket, ends them too."""
        ahead = yield from self._peek(" \t\r\n,")
        if ahead == closer:
            self._scanner.take(1)
        return ahead not in "}])<" or (ahead == "<" and (yield from self._scanner.sees(self._quotes[-1])))

    def _object(self, declared: Declared, closer: str) -> Reading[None]:
        self._sink("{")
        separator = ""
        while (yield from self._goes_on(closer)):
            if mark := (yield from self._accept_quote()):
                key = yield from self._collect(lambda: self._string(mark))
            else:
                key = quote((yield from self._word(*":=,}])")))
            if (yield from self._peek()) in (":", "="):
                self._scanner.take(1)
                self._sink(f"{separator}{key}: ")
                separator = ", "
                yield from self._value(declared.member(string_in(key)))
        self._sink("}")

    def _array(self, declared: Declared, closer: str) -> Reading[None]:
        self._sink("[")
        separator = ""
        while (yield from self._goes_on(closer)):
            self._sink(separator)
            separator = ", "
            yield from self._value(declared.item)
        self._sink("]")

    def _value(self, declared: Declared) -> Reading[None]:
        scanner = self._scanner
        if (ahead := (yield from self._peek())) in BRACKETS:
            kind = "object" if ahead == "{" else "array"
            if self._depth >= DEEPEST:
                pieces = [scanner.take(1)] if ahead == "(" else []
                yield from self._until_the_end(scanner.copy_json(pieces.append))
                self._sink(self._typed("".join(pieces), UNDECLARED) or quote("".join(pieces)))
            elif not declared.allows(kind) and declared.types & {"string", "array"}:
                inner = UNDECLARED if "string" in declared.types else declared.item
                text = yield from self._collect(lambda: self._nested(inner))
                self._sink(quote(text) if "string" in declared.types else f"[{text}]")
            else:
                yield from self._nested(declared)
        elif not (mark := (yield from self._accept_quote())):
            word = yield from self._word(*",}])\n", "</", "<|")
            is_null = PYTHON_WORDS.get(word, word) in ("", "null")
            self._sink("null" if is_null else self._typed(word, declared) or quote(word))
        elif declared.allows("string"):
            yield from self._string(mark)
        else:
            written = yield from self._collect(lambda: self._string(mark))
            self._sink(self._typed(string_in(written), declared) or written)

    def _nested(self, declared: Declared) -> Reading[None]:
        self._depth += 1
        opener = self._scanner.take(1)
        yield from (self._object if opener == "{" else self._array)(declared, BRACKETS[opener])
        self._depth -= 1

    def _word(self, *ends: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self._copy_until(pieces.append, *ends)
        return "".join(pieces).strip()

    def _string(self, *ends: str) -> Reading[None]:
        """Backslashes escape only within ordinary quotes."""
        scanner, escapes = self._scanner, ("\\",) if ends[0] in "\"'" else ()
        self._sink('"')
        while (end := (yield from self._copy_until(self._escaped, *ends, *escapes))) == "\\":
            while len(scanner.text) < (6 if scanner.text[1:2] == "u" else 2) and not scanner.ended:
                yield
            if escape := ESCAPE.match(scanner.text):
                self._sink(scanner.take(escape.end()))
            else:
                self._sink(scanner.take(2)[1] if scanner.text[1:2] == "'" else 2 * scanner.take(1))
        if end == ends[0] or end == ends[0].lstrip():
            scanner.take(len(end))
        self._sink('"')

    def _escaped(self, text: str) -> None:
        self._sink(quote(text)[1:-1])

    def _typed(self, text: str, declared: Declared) -> str | None:
        """The JSON of what `text` spells, if that is of a declared type other than a string."""
        word = PYTHON_WORDS.get(text.strip(), text.strip())
        kind = "object" if word.startswith("{") else "array"
        if kind in declared.types and self._depth < DEEPEST and (nested := self.spelled(word, declared)):
            return nested
        with suppress(ValueError):
            value = from_json(word, allow_inf_nan=False)
            if not isinstance(value, str) and declared.allows(type_of(value)):
                return word
            if isinstance(value, float) and value.is_integer() and "integer" in declared.types:
                return str(int(value))
            if isinstance(value, str) and declared.types and "string" not in declared.types:
                return self._typed(value, declared)
        if "string" in declared.types or not word:
            return None
        if "boolean" in declared.types and word.lower() in TRUTHS:
            return TRUTHS[word.lower()]
        if "array" in declared.types and "array" not in declared.item.types:
            return f"[{self._typed(text, declared.item) or quote(text)}]"
        return None

    def _tags(self, declared: Declared, forgiving: bool) -> Reading[None]:
        """Values are bare, so only the schema tells strings apart."""
        scanner, own = self._scanner, self._syntax.arguments
        start, end = own.string.start, own.string.end.rstrip()
        ends = [end, end.lstrip()]
        if forgiving:  # of a missing end tag
            ends += [f"\n{own.before_key}{key}{start}" for key in declared.keys[:WATCHED_KEYS]]
            ends += [f"\n{self._syntax.tail.lstrip()}"] * (len(words(self._syntax.tail)) > 1)
        opens_value = words(start)[-1] if words(start)[-1].startswith("<") else start.rstrip()[-1]
        self._sink("{")
        separator = ""
        while (yield from scanner.accept(own.before_key)):
            key = (yield from scanner.read_until(start.lstrip()[0])).strip()
            yield from scanner.copy_through(discard, opens_value)
            if start.endswith("\n") and (yield from self._peek(skip="")) == "\n":
                scanner.take(1)
            self._sink(f"{separator}{quote(key)}: ")
            separator, member = ", ", declared.member(key)
            if member.types == {"string"}:
                yield from self._string(*ends)
            else:
                text = string_in((yield from self._collect(lambda: self._string(*ends))))
                self._sink(self._typed(text, member) or quote(text))
        self._sink("}")
