"""Constrained output: llguidance says which tokens may come next."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from tailrace.server.messages import Request

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, tokenizer: "LLTokenizer", grammar: str, stop_token_ids: tuple[int, ...]):
        from llguidance import LLMatcher

        self.matcher = LLMatcher(tokenizer, grammar, log_level=0)
        self.stop_token_ids = stop_token_ids
        # Drafts need rollback, which some Lark features rule out. Failing at it would end the matcher.
        trial = self.matcher.deep_copy()
        first = np.unpackbits(np.frombuffer(trial.compute_bitmask(), np.uint8), bitorder="little").argmax()
        self.takes_drafts = trial.consume_token(int(first)) and trial.rollback(1)

    def fill(self, mask: np.ndarray, drafts: list[int]) -> None:
        """Writes which tokens may follow the drafts. After a draft that is not allowed, nobody reads it."""
        matcher = self.matcher
        taken = matcher.try_consume_tokens(drafts) if drafts else 0
        words = mask.view(np.uint32)
        words[:] = np.frombuffer(matcher.compute_bitmask(), np.uint32, len(mask))
        if matcher.is_accepting():
            for token in self.stop_token_ids:
                words[token // 32] |= 1 << token % 32
        if taken:
            matcher.rollback(taken)

    def consume(self, token: int) -> bool:
        """Returns whether the output is complete, or has failed."""
        self.matcher.consume_token(token)
        return self.matcher.is_stopped()

    @property
    def error(self) -> str | None:
        return self.matcher.get_error().partition("\n")[0] or None


class GrammarCompiler:
    """Works off the step loop, with a thread per tenant so that none waits for another's grammars."""

    def __init__(self, folder: str, vocab_size: int):
        self.folder, self.vocab_size = folder, vocab_size
        self.threads: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self.tokenizer: LLTokenizer | None = None
        self.lock = Lock()

    def submit(self, request: Request, grammar: str) -> Future[Grammar]:
        return self.threads[request.tenant].submit(
            lambda: Grammar(self._tokenizer(), grammar, request.stop_token_ids)
        )

    def _tokenizer(self) -> "LLTokenizer":
        with self.lock:
            if self.tokenizer is None:
                from llguidance.hf import from_tokenizer
                from transformers import AutoTokenizer

                tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
                self.tokenizer = from_tokenizer(tokenizer, max(self.vocab_size, len(tokenizer)))
            return self.tokenizer
