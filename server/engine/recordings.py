"""Runs a function of a batch on the static inputs, from a recording wherever one fits."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tailrace.kernels.interface import Batch, Kernels, Replay
from tailrace.server.engine.inputs import Inputs

SHORT_QUERY = 8  # a token and its drafts
BUCKET_ROWS = 1024  # a larger step takes the device longer than launching it takes Python


def bucket_sizes(largest: int) -> list[int]:
    """Powers of two up to 16, then steps of 8, and from 32 rows up four to each doubling."""
    sizes = [1]
    while (size := sizes[-1]) < largest:
        sizes.append(min(size + min(size, max(8, 1 << size.bit_length() >> 3)), largest))
    return sizes


class Recordings:
    def __init__(
        self, kernels: Kernels, inputs: Inputs, forward: Callable[[Batch], Tensor], max_outputs: int
    ):
        """A batch may name up to `max_outputs` rows."""
        self.kernels, self.inputs, self.forward, self.max_outputs = kernels, inputs, forward, max_outputs
        self.buckets: list[int] = []
        self.replays: dict[tuple[int, int], Replay] = {}  # by rows and longest query
        self.whole: Replay | None = None
        self.result: Tensor | None = None

    def record(self, longest_query: int) -> None:
        """Staged inputs are padded to a recorded size: one each for decoding, verification and prompts."""
        inputs = self.inputs
        if inputs.staged:
            self.buckets = bucket_sizes(min(max(BUCKET_ROWS, self.max_outputs), inputs.max_rows))
            # The largest first, so that the others fit in the memory it used.
            for rows in reversed(self.buckets):
                for query in {1, min(SHORT_QUERY, rows), rows}:
                    if query <= longest_query and (query > SHORT_QUERY or rows < 2 * self.max_outputs):
                        self.replays[rows, query] = self._record(rows, query)
        elif self.kernels.replays_any_rows:
            self.whole = self._record(inputs.max_rows, longest_query)

    def run(self) -> Tensor:
        """Runs the batch that the inputs hold. The result is valid until the next call."""
        inputs = self.inputs
        if replay := self.whole or self._bucket(inputs.rows, inputs.longest_query):
            return replay(inputs.rows, inputs.outputs)[: inputs.outputs]
        return self.forward(inputs.live_batch())[: inputs.outputs]

    def _bucket(self, rows: int, longest_query: int) -> Replay | None:
        if (index := bisect_left(self.buckets, rows)) == len(self.buckets):
            return None
        size = self.buckets[index]
        query = 1 if longest_query == 1 else min(SHORT_QUERY, size) if longest_query <= SHORT_QUERY else size
        return self.replays.get((size, query))

    def _record(self, rows: int, longest_query: int) -> Replay:
        inputs = self.inputs
        inputs.fill([])  # a back end may run the step while it records
        batch = inputs.batch(
            rows, min(rows, inputs.max_sequences), longest_query, min(rows, self.max_outputs)
        )
        return self.kernels.record(
            partial(self.forward if self.kernels.replays_any_rows else self._into_result, batch)
        )

    def _into_result(self, batch: Batch) -> Tensor:
        """A graph keeps what it returns, and logits are too large to keep once for each."""
        result = self.forward(batch)[: self.max_outputs]
        if self.result is None:
            self.result = torch.empty(self.max_outputs, result.shape[1], device=result.device)
        return self.result[: len(result)].copy_(result)
