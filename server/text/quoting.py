"""Keeps the control tokens that a request quotes as text."""

import re
import secrets
from collections.abc import Collection
from typing import Any

from tailrace.server.text.tokenizer import Tokenizer

# Goes inside each control token that a request quotes, and the prompt is tokenized in the pieces between.
# transformers' own sanitizing misses the keys of tool schemas, and templates that escape what they print.
SEAM = str(secrets.randbits(128))


class Quoter:
    def __init__(self, tokenizer: Tokenizer, markup: str):
        """Beside the special tokens, the added ones that occur in `markup` count as control tokens."""
        self._tokenizer = tokenizer
        self._controls = {
            text
            for text, token in tokenizer.added.items()
            if len(text.strip()) > 1 and (token in tokenizer.special or text in markup)
        }
        self._lengths = {len(text) for text in self._controls}
        starts = {re.escape(text[0]) + f"(?={re.escape(text[1])})" for text in self._controls}
        self._start = re.compile("|".join(starts) or "(?!)")

    def quote(self, value: Any, spared: Collection[str] = ()) -> Any:
        """The same JSON value, with a seam in each control token but those that are spared."""
        if isinstance(value, str):
            return self._start.sub(lambda match: self._seam(match, spared), value)
        if isinstance(value, dict):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(item) for item in value]
        return value

    def encode(self, prompt: str) -> list[int]:
        first, *pieces = prompt.split(SEAM)
        tokens = self._tokenizer.encode(first)
        for piece in pieces:
            tokens += self._tokenizer.encode_within(piece)
        return tokens

    def _seam(self, match: re.Match[str], spared: Collection[str]) -> str:
        candidates = (match.string[match.start() : match.start() + length] for length in self._lengths)
        return match[0] + SEAM if self._controls.intersection(candidates).difference(spared) else match[0]
