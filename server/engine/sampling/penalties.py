"""Penalties, logit bias and min_tokens, as a short list of edits to one row of logits."""

from collections import Counter

import numpy as np

from tailrace.server.messages import Request, Sampling

BANNED = -1e9  # finite, so that a grammar which allows nothing but a stop token still gets one
TOKEN, DIVISOR, OFFSET = range(3)


def penalizes(sampling: Sampling) -> bool:
    counts = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    return bool(counts or sampling.no_repeat_ngram_size)


def repeating_tokens(text: np.ndarray, size: int) -> list[int]:
    """Those that would complete an n-gram which the text already has."""
    ends = np.arange(size - 1, len(text))
    for back in range(1, min(size, len(text))):
        ends = ends[text[ends - back] == text[-back]]
    return np.unique(text[ends]).tolist()


class Penalties:
    """Keeps one edit per token that has any, and updates only those of new tokens.

    What the request names is set up with numpy alone, since all its choices may start in one step.
    """

    def __init__(self, request: Request):
        self.sampling = sampling = request.sampling
        self.min_length = len(request.prompt) + request.min_tokens
        self.counts: Counter[int] = Counter()
        self.counted = self.prompt_length = len(request.prompt)

        stops = np.array(request.stop_token_ids if request.min_tokens else (), np.int32)
        repeated = np.array(request.prompt if sampling.repetition_penalty != 1 else (), np.int32)
        biased, biases = np.array(sampling.logit_bias).reshape(-1, 2).T
        self.named = np.unique(np.concatenate([stops, repeated, biased.astype(np.int32)]))
        self.stop_slots = self.named.searchsorted(stops)
        # The edits before any output. float32 holds ids up to 2 ** 24 exactly.
        self.first = np.zeros((len(self.named), 3), np.float32)
        self.first[:, TOKEN], self.first[:, DIVISOR] = self.named, 1
        self.first[np.isin(self.named, repeated), DIVISOR] = sampling.repetition_penalty
        self.first[self.named.searchsorted(biased), OFFSET] = biases
        self.table = np.concatenate([self.first, np.empty((64, 3), np.float32)])
        self.further_slots: dict[int, int] = {}  # of the tokens that only the output has

    def edits(self, tokens: list[int], drafts: list[int], position: int) -> np.ndarray:
        """[edits, 3] for the token at `position`, which follows the tokens and then the drafts."""
        if not penalizes(self.sampling):
            tokens = drafts = []
        for token in tokens[self.counted :] + drafts:
            self._count(token, 1)
        self.counted = len(tokens)
        size = self.sampling.no_repeat_ngram_size
        repeating = repeating_tokens(np.array(tokens + drafts), size) if size else []
        banned = [self._count(token, 0) for token in repeating]
        edits = self.table[: len(self.named) + len(self.further_slots)].copy()
        for token in drafts:
            self._count(token, -1)
        if self.sampling.penalty_window is not None:
            self._keep_to_window(edits, tokens, drafts, self.sampling.penalty_window)
        if banned:
            edits[banned, OFFSET] = BANNED
        if position < self.min_length:
            edits[self.stop_slots, OFFSET] = BANNED
        return edits

    def _keep_to_window(self, edits: np.ndarray, tokens: list[int], drafts: list[int], window: int) -> None:
        """Penalizes again, from the last `window` tokens alone."""
        start, sampling = max(len(tokens) + len(drafts) - window, 0), self.sampling
        recent = np.array(tokens[start:] + drafts[max(start - len(tokens), 0) :], np.int32)
        output, ids = np.sort(recent[max(self.prompt_length - start, 0) :]), edits[:, TOKEN].astype(np.int32)
        counts = output.searchsorted(ids, "right") - output.searchsorted(ids)
        edits[:, DIVISOR] = np.where(np.isin(ids, recent), sampling.repetition_penalty, 1)
        edits[:, OFFSET] = -sampling.presence_penalty * (counts > 0) - sampling.frequency_penalty * counts
        edits[: len(self.first), OFFSET] += self.first[:, OFFSET]

    def _count(self, token: int, change: int) -> int:
        """Returns the token's slot in the table."""
        count = self.counts[token] = self.counts[token] + change
        slot, divisor, offset = int(self.named.searchsorted(np.int32(token))), 1.0, 0.0
        if slot < len(self.named) and self.named[slot] == token:
            _, divisor, offset = self.first[slot].tolist()
        else:
            slot = self.further_slots.setdefault(token, len(self.named) + len(self.further_slots))
            if slot == len(self.table):
                self.table = np.concatenate([self.table, self.table])
        if count:
            divisor = self.sampling.repetition_penalty
            offset -= self.sampling.presence_penalty + self.sampling.frequency_penalty * count
        self.table[slot] = token, divisor, offset
        return slot
