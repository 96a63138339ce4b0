"""Penalties, logit bias and min_tokens, as a short list of edits to one row of logits."""

from collections import Counter

import numpy as np

from tailrace.server.messages import Request, Sampling

BANNED = -1e9  # finite, so that a grammar which allows nothing but a stop token still gets one
TOKEN, DIVISOR, OFFSET = range(3)


def penalizes(sampling: Sampling) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)


class Penalties:
    """Keeps one edit per token that has any, and updates only those of new tokens."""

    def __init__(self, request: Request):
        self.sampling = sampling = request.sampling
        self.min_length = len(request.prompt) + request.min_tokens
        self.bias = dict(sampling.logit_bias)
        self.repeated = set(request.prompt) if sampling.repetition_penalty != 1 else set()
        self.reads_output = penalizes(sampling)
        self.counts: Counter[int] = Counter()
        self.counted = len(request.prompt)
        self.slots: dict[int, int] = {}
        self.table = np.empty((64, 3), np.float32)  # float32 holds ids up to 2 ** 24 exactly
        stops = request.stop_token_ids if request.min_tokens else ()
        for token in (*stops, *self.bias, *self.repeated):
            self._count(token, 0)
        self.stop_slots = [self.slots[token] for token in stops]

    def edits(self, tokens: list[int], drafts: list[int], position: int) -> np.ndarray:
        """[edits, 3] for the token at `position`, which follows the tokens and then the drafts."""
        if not self.reads_output:
            tokens = drafts = []
        for token in tokens[self.counted :] + drafts:
            self._count(token, 1)
        self.counted = len(tokens)
        edits = self.table[: len(self.slots)].copy()
        for token in drafts:
            self._count(token, -1)
        if position < self.min_length:
            edits[self.stop_slots, OFFSET] = BANNED
        return edits

    def _count(self, token: int, change: int) -> None:
        count = self.counts[token] = self.counts[token] + change
        slot = self.slots.setdefault(token, len(self.slots))
        if slot == len(self.table):
            self.table = np.concatenate([self.table, self.table])
        sampling = self.sampling
        divisor = sampling.repetition_penalty if count or token in self.repeated else 1.0
        penalty = sampling.presence_penalty + sampling.frequency_penalty * count if count else 0.0
        self.table[slot] = token, divisor, self.bias.get(token, 0.0) - penalty
