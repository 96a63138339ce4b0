"""Tokens to append-only text, and the search for strings in text that is still growing."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from tailrace.server.text.tokenizer import Tokenizer

REPLACEMENT = "\ufffd"
CHARACTER_TOKENS = 4  # one character takes at most this many
LONGEST_WAIT = 32  # tokens; bounds the cost of a run of invalid bytes


class Detokenizer:
    """Decodes each token behind the one before, since its spacing can depend on that.

    tokenizers' DecodeStream works alike, but cannot flush, and fails on some invalid bytes.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()):
        self._decode = tokenizer.decode
        tails = (prompt[-length:] for length in range(1, CHARACTER_TOKENS + 1))
        self._context = list(next((tail for tail in tails if REPLACEMENT not in self._decode(tail)), ()))
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.flush()
        if text.endswith(REPLACEMENT) and len(self._pending) < LONGEST_WAIT:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """The text of the tokens that wait for the rest of a character."""
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


class Markers:
    """Strings to find in a stream."""

    def __init__(self, strings: Iterable[str]):
        self._sorted = sorted(strings)
        self._pattern = re.compile("|".join(map(re.escape, self._sorted)) or "(?!)")
        self._longest = max(map(len, self._sorted), default=0)

    def split(self, text: str) -> tuple[str, str | None, str]:
        """The text before the first marker, the marker and the rest.

        Without a marker, the rest is the end of the text that may yet become one.
        """
        if match := self._pattern.search(text):
            return text[: match.start()], match[0], text[match.end() :]
        for start in range(max(len(text) - self._longest, 0), len(text)):
            tail = text[start:]
            place = bisect_left(self._sorted, tail)
            if place < len(self._sorted) and self._sorted[place].startswith(tail):
                return text[:start], None, tail
        return text, None, ""
