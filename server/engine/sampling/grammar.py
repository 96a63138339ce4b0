"""Constrained output: llguidance says which tokens may come next.

Users' grammars can make any call of llguidance slow, so the step loop makes none. Each grammar has a thread.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from threading import Lock, Semaphore
from time import thread_time
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

TENANT_BYTES = 128 << 20  # for the grammars of one tenant
TENANT_THREADS = 2  # that make its masks at one time
SLOW_SECONDS = 0.005  # of CPU time, for one mask
WAIT_SECONDS, WAIT_SECONDS_PER_MASK = 0.01, 0.0005  # how long a step waits for masks
# The lexer remembers each state that a mask has visited, and fails at its limit.
FIRST_STATES, MOST_STATES, STATE_BYTES = 1 << 10, 1 << 18, 1536

Result = TypeVar("Result")


class Mask(NamedTuple):
    words: np.ndarray  # one bit per token
    accepting: bool  # the output may end here


class Verdict(NamedTuple):
    """What a grammar makes of some more tokens."""

    taken: int
    complete: bool = False
    error: str | None = None
    mask: Mask | None = None  # of the token after them


def allows(words: np.ndarray, token: int) -> bool:
    return bool(words[token // 32] >> token % 32 & 1)


def judge(matcher: LLMatcher, tokens: Sequence[int], goes_on: bool) -> Verdict:
    def failure(taken: int) -> Verdict:
        return Verdict(taken, error=matcher.get_error().partition("\n")[0])

    for taken, token in enumerate(tokens):
        if not matcher.consume_token(token):
            return failure(taken)
        if matcher.is_stopped():
            return Verdict(taken + 1, complete=True)
    if not goes_on:
        return Verdict(len(tokens))
    mask = Mask(np.frombuffer(matcher.compute_bitmask(), np.uint32), matcher.is_accepting())
    return failure(len(tokens)) if matcher.is_error() else Verdict(len(tokens), mask=mask)


def wait_for_masks(jobs: Iterable[Future[Result]]) -> None:
    if jobs := list(jobs):
        wait(jobs, WAIT_SECONDS + WAIT_SECONDS_PER_MASK * len(jobs))


class GrammarQuota:
    """What the grammars of one tenant share."""

    def __init__(self) -> None:
        self.grammars: dict[str, Grammar] = {}  # by source
        self.threads = Semaphore(TENANT_THREADS)
        self.compile_turn, self.slow_turn = Lock(), Lock()

    @property
    def free_bytes(self) -> int:
        return TENANT_BYTES - sum(grammar.memory for grammar in list(self.grammars.values()))


class Grammar:
    """A compiled grammar. Its sequences' matchers are copies of one, and share its lexer."""

    def __init__(self, tokenizer: LLTokenizer, source: str, compiled_bytes: int, quota: GrammarQuota):
        self.tokenizer, self.source, self.quota = tokenizer, source, quota
        self.compiled_bytes, self.max_states = compiled_bytes, FIRST_STATES
        self.original: LLMatcher | None = None
        self.matchers: WeakKeyDictionary[GrammarState, LLMatcher] = WeakKeyDictionary()
        self.users: set[int] = set()  # request ids
        self.slow = self.closed = False
        self.thread = ThreadPoolExecutor(1, "grammar")
        self.compiled = self.thread.submit(self._compile)

    @property
    def memory(self) -> int:
        return self.compiled_bytes + self.max_states * STATE_BYTES

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        return self.thread.submit(self._run, job)

    def close(self) -> None:
        self.closed = True
        self.thread.shutdown(wait=False, cancel_futures=True)

    def read(self, state: "GrammarState", tokens: Sequence[int], goes_on: bool, drafted: bool) -> Verdict:
        """Any failure may come from a lexer that others have filled, so only one on a new lexer counts."""
        max_states = self.max_states
        while True:
            fresh = self.original is None
            matcher = self._matcher(state)
            verdict = judge(matcher.deep_copy() if drafted else matcher, tokens, goes_on)
            if not verdict.error:
                return verdict
            self.original = None
            self.matchers.clear()
            if fresh and self.max_states == MOST_STATES:
                self.max_states = max_states
                return verdict
            if fresh or self.quota.free_bytes > 3 * self.max_states * STATE_BYTES:
                self.max_states = min(4 * self.max_states, MOST_STATES)

    def _compile(self) -> Verdict:
        with self.quota.compile_turn:
            return Verdict(0) if self.closed else self.read(GrammarState(self, ()), (), True, False)

    def _run(self, job: Callable[[], Result]) -> Result:
        # Slow grammars take turns, which leaves a thread to the tenant's other ones.
        turn: AbstractContextManager[object] = self.quota.slow_turn if self.slow else nullcontext()
        with turn, self.quota.threads:
            started = thread_time()
            result = job()
            self.slow = thread_time() - started > SLOW_SECONDS
        return result

    def _matcher(self, state: "GrammarState") -> LLMatcher:
        if self.original is None:
            limits = LLParserLimits(max_lexer_states=self.max_states, verbose_errors=False)
            self.original = LLMatcher(self.tokenizer, self.source, log_level=0, limits=limits)
        if (matcher := self.matchers.get(state)) is None:
            matcher = self.matchers[state] = self.original.deep_copy()
            for token in state.history:  # one by one, since each call holds the GIL
                matcher.consume_token(token)
        return matcher


class GrammarState:
    """One sequence's place in its grammar. It has no matcher until it has a token."""

    def __init__(self, grammar: Grammar, stop_token_ids: tuple[int, ...], first: Mask | None = None):
        self.grammar, self.stop_token_ids = grammar, stop_token_ids
        self.history: list[int] = []  # belongs to the grammar's thread
        # By the drafts that they follow. None stands after a draft that cannot be accepted.
        self.masks: dict[tuple[int, ...], Mask | None] = {(): first}
        self.missed = False  # a token was sampled without its mask
        # For how many more tokens a late mask is remembered. Each further one doubles it.
        self.caution, self.next_caution = 0, 1

    def advance(self, tokens: list[int], goes_on: bool) -> Future[Verdict]:
        """There is no mask until `resume` is given the one from the verdict."""

        def job() -> Verdict:
            verdict = self.grammar.read(self, tokens, goes_on, drafted=False)
            self.history += tokens
            return verdict

        self.masks = {}
        return self.grammar.submit(job)

    def resume(self, mask: Mask | None) -> None:
        self.masks = {(): mask}
        self.caution = max(self.caution - 1, 0)

    def note_late(self) -> None:
        self.missed = False
        if not self.caution:
            self.caution = self.next_caution = 2 * self.next_caution

    def look_ahead(self, drafts: list[int]) -> Future[None]:
        """Makes the mask after the drafts. That after all but the last must have been asked for."""
        masks, key = self.masks, tuple(drafts)

        def job() -> None:
            if masks is not self.masks or key in masks or key[:-1] not in masks:
                return
            if (before := masks[key[:-1]]) is None or not allows(before.words, key[-1]):
                masks[key] = None
            elif not (verdict := self.grammar.read(self, key, True, drafted=True)).error:
                masks[key] = verdict.mask

        return self.grammar.submit(job)

    def fill(self, words: np.ndarray, drafts: list[int]) -> None:
        """Writes which tokens may follow the drafts, if that is known."""
        key = tuple(drafts)
        if key not in self.masks:
            self.missed = True
        elif mask := self.masks[key]:
            words[:] = mask.words[: len(words)]
            if mask.accepting:
                stops = np.array(self.stop_token_ids, np.uint32)
                np.bitwise_or.at(words, stops // 32, 1 << stops % 32)
