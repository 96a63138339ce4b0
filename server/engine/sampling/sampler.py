"""Turns rows of logits into tokens, each row by its own request's rules."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.interface import Kernels, Replay, SamplingBatch
from tailrace.server.engine.recordings import bucket_sizes
from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.sampling.grammar import allows, wait_for_masks
from tailrace.server.engine.sampling.penalties import TOKEN
from tailrace.server.engine.transfer import Mirror, upload

SETTINGS = 5


class Pick(NamedTuple):
    """A row of logits: it yields the token at `position`, after the known tokens and then the drafts."""

    state: RequestState
    position: int
    drafts: list[int]


class Sampler:
    def __init__(self, kernels: Kernels, vocab_size: int, rows: int, staged: bool):
        self.kernels = kernels
        # Two lines of 64-bit keys, then one line per setting.
        self.fields = Mirror((2 + SETTINGS, rows), kernels.device, staged)
        self.keys = self.fields.array[:2].reshape(-1).view(np.uint64)
        self.masks = Mirror((rows, ceil(vocab_size / 32)), kernels.device, staged)
        self.batch = cache(self._batch)
        self.recorded: int | None = None  # the address of the logits that the replays read
        self.buckets = bucket_sizes(rows)
        self.replays: dict[tuple[int, bool], Replay] = {}  # by rows, and whether they are constrained

    def record(self, logits: Tensor) -> None:
        """For a buffer that steps leave their logits in. Padding rows sample what nobody reads."""
        self.fields.array[-1] = 1  # every row needs a token below its limit
        self.fields.push()
        self.recorded = logits.data_ptr()
        for rows, constrained in product(reversed(self.buckets), (False, True)):
            step = partial(self.kernels.sample, logits[:rows], self.batch(rows, constrained))
            self.replays[rows, constrained] = self.kernels.record(step)

    def sample(self, logits: Tensor, picks: list[Pick]) -> Tensor:
        """Leaves the logits as they were, so that logprobs are the model's own."""
        rows = len(picks)
        settings = b"".join([pick.state.settings for pick in picks])
        self.fields.array[2:, :rows] = np.frombuffer(settings, np.int32).reshape(rows, SETTINGS).T
        self.keys[:rows] = [state.noise_key(position) for state, position, _ in picks]
        self.fields.push()
        constrained = self._constrain(picks)
        with self._penalized(logits, picks):
            if logits.data_ptr() == self.recorded:
                return self.replays[self.buckets[bisect_left(self.buckets, rows)], constrained](rows)[:rows]
            return self.kernels.sample(logits, self.batch(rows, constrained))

    def _batch(self, rows: int, constrained: bool) -> SamplingBatch:
        keys = self.fields.tensor[:2].view(-1).view(torch.int64)[:rows]
        temperature, top_k, top_p, min_p, limits = self.fields.tensor[2:, :rows]
        temperature, top_p, min_p = (field.view(torch.float32) for field in (temperature, top_p, min_p))
        allowed = self.masks.tensor[:rows] if constrained else None
        return SamplingBatch(temperature, top_k, top_p, min_p, keys, limits, allowed)

    def _constrain(self, picks: list[Pick]) -> bool:
        forced = {
            row: token
            for row, (state, _, drafts) in enumerate(picks)
            if state.thought and (token := state.thought.forced_token(state.tokens, drafts)) is not None
        }
        grammars = [
            (row, state.grammar, drafts) for row, (state, _, drafts) in enumerate(picks) if state.grammar
        ]
        if not (forced or grammars):
            return False
        masks = self.masks.array.view(np.uint32)
        self.masks.array[: len(picks)] = -1
        wait_for_masks(
            grammar.look_ahead(drafts) for _, grammar, drafts in grammars if drafts and not grammar.missed
        )
        for row, grammar, drafts in grammars:
            grammar.fill(masks[row], drafts)
        for row, token in forced.items():
            if allows(masks[row], token):
                masks[row] = 0
                masks[row, token // 32] = 1 << token % 32
        self.masks.push(np.s_[: len(picks)])
        return True

    @contextmanager
    def _penalized(self, logits: Tensor, picks: list[Pick]) -> Iterator[None]:
        edits = {
            row: state.penalties.edits(state.tokens, drafts, position)
            for row, (state, position, drafts) in enumerate(picks)
            if state.penalties
        }
        if not edits:
            yield
            return
        table = np.concatenate(list(edits.values()))
        owners = np.repeat(list(edits), [len(edit) for edit in edits.values()])
        rows, tokens = upload(np.stack([owners, table[:, TOKEN].astype(np.int64)]), logits.device)
        _, divisors, offsets = upload(table.T, logits.device)
        raw = logits[rows, tokens]
        logits[rows, tokens] = torch.where(raw > 0, raw / divisors, raw * divisors) + offsets
        yield
        logits[rows, tokens] = raw
