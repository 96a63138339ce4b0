"""Packs the texts of pooling requests into steps, without padding and with no Python for each text."""

from collections import OrderedDict, deque
from time import monotonic
from typing import NamedTuple

import numpy as np

from tailrace.server.messages import PoolRequest


class Texts:
    """A pooling request's progress."""

    def __init__(self, request: PoolRequest):
        self.request = request
        self.starts = np.concatenate([[0], request.lengths.cumsum()])  # of each text's tokens, and their end
        self.scheduled = self.scheduled_tokens = 0
        self.arrival = monotonic()
        self.queue_seconds = 0.0

    @property
    def waiting(self) -> int:
        return len(self.request.lengths) - self.scheduled


class TextChunk(NamedTuple):
    """A run of one request's tokens, which completes its texts start to end."""

    texts: Texts
    start: int
    end: int
    tokens: slice


class TextScheduler:
    """Tenants take turns, and so do each one's requests: a query never waits for the end of a bulk job.

    A text that is longer than a step is alone in it. With `splits` it takes several, and has the one cache
    meanwhile.
    """

    def __init__(self, step_tokens: int, max_texts: int, splits: bool = False):
        self.step_tokens, self.max_texts, self.splits = step_tokens, max_texts, splits
        self.queues: OrderedDict[int, deque[Texts]] = OrderedDict()  # by tenant
        self.waiting = 0  # texts
        self.cached: Texts | None = None  # its next text is partly computed

    def add(self, request: PoolRequest) -> Texts:
        texts = Texts(request)
        self.queues.setdefault(request.tenant, deque()).append(texts)
        self.waiting += texts.waiting
        return texts

    def remove(self, texts: Texts) -> None:
        if self.cached is texts:
            self.cached = None
        if texts in (queue := self.queues.get(texts.request.tenant, deque())):
            self.waiting -= texts.waiting
            queue.remove(texts)
            if not queue:
                del self.queues[texts.request.tenant]

    def schedule(self) -> list[TextChunk]:
        chunks: list[TextChunk] = []
        rows, places = self.step_tokens, self.max_texts
        while self.queues and places:
            tenant, queue = next(iter(self.queues.items()))
            texts = queue[0]
            fitting = int(texts.starts.searchsorted(texts.scheduled_tokens + rows, "right")) - 1
            end = min(fitting, texts.scheduled + places)
            if end > texts.scheduled and texts is not self.cached:
                chunk = self._advance(texts, end, texts.starts[end])
                rows, places = rows - (chunk.tokens.stop - chunk.tokens.start), places - (end - chunk.start)
            elif chunks:
                break
            else:
                chunk, places = self._advance_long(self.cached or texts), 0
            chunks.append(chunk)
            queue.rotate(-1)
            self.queues.move_to_end(tenant)
            if not chunk.texts.waiting:
                self.remove(chunk.texts)
        return chunks

    def _advance_long(self, texts: Texts) -> TextChunk:
        """Whoever waits for the cache gives its turn to the text that has it."""
        stop = texts.starts[texts.scheduled + 1]
        if self.splits and stop - texts.scheduled_tokens > self.step_tokens:
            self.cached = texts
            return self._advance(texts, texts.scheduled, texts.scheduled_tokens + self.step_tokens)
        self.cached = None
        return self._advance(texts, texts.scheduled + 1, stop)

    def _advance(self, texts: Texts, end: int, stop: int) -> TextChunk:
        chunk = TextChunk(texts, texts.scheduled, end, slice(texts.scheduled_tokens, stop))
        if not texts.scheduled_tokens:
            texts.queue_seconds = monotonic() - texts.arrival
        self.waiting -= end - texts.scheduled
        texts.scheduled, texts.scheduled_tokens = end, stop
        return chunk
