"""A decoder bound to the static inputs, run from recordings wherever one fits."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tailrace.kernels.interface import Batch, Replay
from tailrace.models.decoder import Decoder
from tailrace.server.engine.inputs import Inputs
from tailrace.server.engine.transfer import Mirror

SHORT_QUERY = 8  # a token and its drafts
LOGIT_ROWS = 256  # the head takes this many rows at once, or one per sequence if that is more
BUCKET_ROWS = 1024  # a larger step takes the device longer than launching it takes Python


def bucket_sizes(largest: int) -> list[int]:
    """Powers of two up to 16, then steps of 8, and from 32 rows up four to each doubling."""
    sizes = [1]
    while (size := sizes[-1]) < largest:
        sizes.append(min(size + min(size, max(8, 1 << size.bit_length() >> 3)), largest))
    return sizes


class Model:
    def __init__(self, decoder: Decoder, caches: list[Tensor], inputs: Inputs):
        self.decoder, self.caches, self.inputs = decoder, caches, inputs
        self.kernels = decoder.kernels
        self.logit_rows = min(max(LOGIT_ROWS, inputs.max_sequences), inputs.max_rows)
        self.chosen = Mirror((self.logit_rows,), self.kernels.device, inputs.fields.staged)
        self.buckets: list[int] = []
        self.replays: dict[tuple[int, int], Replay] = {}  # by rows and longest query
        self.whole: Replay | None = None
        self.head: Replay | None = None
        self.hidden: Tensor

    def record_whole(self) -> None:
        """One recording serves every step."""
        self.whole = self._record(self.inputs.max_rows, self.inputs.max_rows)
        self.head = self.kernels.record(lambda: self.decoder.logits(self.hidden, self.chosen.tensor))

    def record_buckets(self, longest_query: int) -> None:
        """Steps are padded to a recorded size: one each for decoding, verification and prompts."""
        self.buckets = bucket_sizes(min(max(BUCKET_ROWS, self.logit_rows), self.inputs.max_rows))
        # The largest first, so that the others fit in the memory it used.
        for rows in reversed(self.buckets):
            for query in {1, min(SHORT_QUERY, rows), rows}:
                if query <= longest_query and (query > SHORT_QUERY or rows < 2 * self.logit_rows):
                    self.replays[rows, query] = self._record(rows, query)

    def forward(self) -> None:
        """Runs the batch that the inputs hold."""
        inputs = self.inputs
        if replay := self.whole or self._bucket(inputs.rows, inputs.longest_query):
            self.hidden = replay(inputs.rows)
        else:
            self._run(inputs.batch(inputs.rows, inputs.sequences, inputs.longest_query))

    def logits(self, rows: Sequence[int]) -> Tensor:
        """Of these rows of the last batch. Valid until the next call."""
        count = len(rows)
        self.chosen.array[:count] = rows
        self.chosen.push()
        if self.head:
            return self.head(count)[:count]
        return self.decoder.logits(self.hidden, self.chosen.tensor[:count])

    def _bucket(self, rows: int, longest_query: int) -> Replay | None:
        if (index := bisect_left(self.buckets, rows)) == len(self.buckets):
            return None
        size = self.buckets[index]
        query = 1 if longest_query == 1 else min(SHORT_QUERY, size) if longest_query <= SHORT_QUERY else size
        return self.replays.get((size, query))

    def _record(self, rows: int, longest_query: int) -> Replay:
        self.inputs.fill([])  # a back end may run the step while it records
        batch = self.inputs.batch(rows, min(rows, self.inputs.max_sequences), longest_query)
        return self.kernels.record(partial(self._run, batch))

    def _run(self, batch: Batch) -> Tensor:
        self.hidden = self.decoder.forward(batch, self.caches)
        return self.hidden
