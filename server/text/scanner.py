"""Reads a stream of text from a generator, which pauses where the text runs out.

What a reader decides therefore never depends on how the stream was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

from tailrace.server.text.detokenizer import Markers
from tailrace.server.text.markup import CALL_ID

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

WORD = re.compile(r"\s*([\w.:-]{0,260})")

markers = lru_cache(256)(Markers)


def discard(text: str) -> None:
    """A sink for markup."""


class EndOfText(Exception):
    """Raised in a reader that wants more than there will ever be."""


class Scanner:
    def __init__(self, whole: str | None = None):
        self.text = whole or ""  # has arrived, and is not yet read
        self.ended = whole is not None
        self.cut = False  # by max_tokens, and not by the model
        self.record: list[str] | None = None  # while set, collects all that is read

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        if self.record is not None:
            self.record.append(taken)
        return taken

    def more(self) -> Reading[None]:
        if self.ended:
            raise EndOfText
        yield

    def peek(self, skip: str = " \t\r\n") -> Reading[str]:
        """Skips the given characters and returns the next one, unread."""
        while True:
            self.take(len(self.text) - len(self.text.lstrip(skip)))
            if self.text:
                return self.text[0]
            yield from self.more()

    def sees(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next, white space aside. Nothing is read."""
        while (
            len(ahead := self.text.lstrip()) < len(literal) and literal.startswith(ahead) and not self.ended
        ):
            yield
        return ahead.startswith(literal)

    def accept(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)):
            self.take(self.text.index(literal) + len(literal))
        return found

    def accept_each(self, literals: Iterable[str]) -> Reading[int]:
        """Returns how many of them were missing."""
        missing = 0
        for literal in literals:
            missing += not (yield from self.read_word() if literal == CALL_ID else self.accept(literal))
        return missing

    def read_word(self) -> Reading[str]:
        """A tool's name, or a call's id. Empty if something else comes next."""
        while True:
            match = WORD.match(self.text)
            assert match
            if match.end() < len(self.text) or (self.ended and not self.cut):
                return self.take(match.end() if match[1] else 0).lstrip()
            yield from self.more()

    def copy_until(self, sink: Sink, *ends: str) -> Reading[str]:
        """Passes on the text before the first of `ends`, which is returned, unread."""
        while True:
            before, found, _ = markers(ends).split(self.text)
            sink(self.take(len(self.text) if self.ended and not found else len(before)))
            if found:
                return found
            yield from self.more()

    def copy_through(self, sink: Sink, *ends: str) -> Reading[str]:
        """The same, but the end is read too."""
        return self.take(len((yield from self.copy_until(sink, *ends))))

    def read_until(self, *ends: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_until(pieces.append, *ends)
        return "".join(pieces)

    def copy_json(self, sink: Sink) -> Reading[None]:
        """Passes on one JSON value, whose end is found by its brackets and quotes alone."""
        if (yield from self.peek()) not in '{["':
            yield from self.copy_until(sink, ",", "}", "]")
            return
        depth, quoted, escaped = 0, False, False
        while True:
            for place, character in enumerate(self.text):
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                else:
                    quoted = character == '"'
                    depth += (character in "{[") - (character in "}]")
                if not depth and not quoted:
                    sink(self.take(place + 1))
                    return
            sink(self.take(len(self.text)))
            yield from self.more()

    def read_json(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_json(pieces.append)
        return "".join(pieces)
