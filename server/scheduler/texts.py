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
        self.scheduled = 0  # texts
        self.arrival = monotonic()
        self.queue_seconds = 0.0

    @property
    def waiting(self) -> int:
        return len(self.request.lengths) - self.scheduled


class TextChunk(NamedTuple):
    """The texts start to end of one request."""

    texts: Texts
    start: int
    end: int

    @property
    def rows(self) -> slice:
        return slice(self.texts.starts[self.start], self.texts.starts[self.end])


class TextScheduler:
    """Tenants take turns, and so do each one's requests: a query never waits for the end of a bulk job."""

    def __init__(self, step_tokens: int, max_texts: int):
        self.step_tokens, self.max_texts = step_tokens, max_texts
        self.queues: OrderedDict[int, deque[Texts]] = OrderedDict()  # by tenant
        self.waiting = 0  # texts

    def add(self, request: PoolRequest) -> Texts:
        texts = Texts(request)
        self.queues.setdefault(request.tenant, deque()).append(texts)
        self.waiting += texts.waiting
        return texts

    def remove(self, texts: Texts) -> None:
        if texts.waiting:
            self.waiting -= texts.waiting
            tenant = texts.request.tenant
            self.queues[tenant].remove(texts)
            if not self.queues[tenant]:
                del self.queues[tenant]

    def schedule(self) -> list[TextChunk]:
        """A text that is longer than a step gets one to itself."""
        chunks: list[TextChunk] = []
        rows, places = self.step_tokens, self.max_texts
        while self.queues:
            tenant, queue = next(iter(self.queues.items()))
            texts = queue[0]
            start = texts.scheduled
            fitting = int(texts.starts.searchsorted(texts.starts[start] + rows, "right")) - 1 - start
            count = min(fitting if chunks else max(fitting, 1), places)
            if count <= 0:
                break
            chunks.append(TextChunk(texts, start, start + count))
            rows -= texts.starts[start + count] - texts.starts[start]
            places -= count
            self.waiting -= count
            texts.scheduled += count
            if not start:
                texts.queue_seconds = monotonic() - texts.arrival
            queue.rotate(-1)
            if not texts.waiting:
                queue.pop()
            self.queues.move_to_end(tenant)
            if not queue:
                del self.queues[tenant]
        return chunks
