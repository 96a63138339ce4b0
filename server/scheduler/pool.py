"""The pages of one cache group."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from math import inf


@dataclass(slots=True)
class Retention:
    """How many cached pages a pool keeps before it reuses them, rather than touch fresh memory."""

    pages: float = inf
    minor_pages: float = inf  # of these: pages of short sequences, which nobody has shared


class PagePool:
    """Each page is held by sequences, cached under its hash, or free. Page 0 stands for none."""

    def __init__(self, size: int):
        self.size = size
        self.retention = Retention()
        self.holders: dict[int, int] = {}
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently held first
        self.minor: OrderedDict[int, None] = OrderedDict()  # some of those, in the same order
        self.freed: list[int] = []
        self.touched = 0  # higher pages were never handed out, so they take no RAM
        self.by_hash: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}
        self.shared: set[int] = set()  # cached or held pages that have been a hit
        self.dropped: OrderedDict[bytes, bool] = OrderedDict()  # evicted hashes, and whether as minor ones
        self.allocations: Counter[int] = Counter()  # by page: tells a reader whether it was given away

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def allocate(self) -> int:
        if self.freed:
            page = self.freed.pop()
        elif len(self.minor) > self.retention.minor_pages:
            page = self._evict(next(iter(self.minor)))
        elif len(self.cached) > self.retention.pages or self.touched == self.size:
            page = self._evict(next(iter(self.cached)))
        else:
            page = self.touched = self.touched + 1
        self.holders[page] = 1
        self.allocations[page] += 1
        return page

    def share(self, page_hash: bytes) -> int:
        page = self.by_hash[page_hash]
        self.cached.pop(page, None)
        self.minor.pop(page, None)
        self.shared.add(page)
        self.holders[page] = self.holders.get(page, 0) + 1
        return page

    def release(self, page: int, short: bool = False) -> None:
        """`short` says that the page is of a sequence which costs little to compute again."""
        if others := self.holders.pop(page) - 1:
            self.holders[page] = others
        elif page in self.hash_of:
            self.cached[page] = None
            if short and page not in self.shared:
                self.minor[page] = None
        else:
            self.freed.append(page)

    def publish(self, page: int, page_hash: bytes) -> None:
        if page_hash not in self.by_hash and page not in self.hash_of:
            self.by_hash[page_hash] = page
            self.hash_of[page] = page_hash
            if page_hash in self.dropped:  # it was needed again, so the pool keeps too few
                self.retention.pages += 1
                self.retention.minor_pages += self.dropped.pop(page_hash)

    def forget(self, page_hash: bytes) -> None:
        """Frees the page cached under this hash, if there is one and nobody holds it."""
        if (page := self.by_hash.get(page_hash, 0)) in self.cached:
            self._uncache(page)
            self.freed.append(page)

    def _evict(self, page: int) -> int:
        self.dropped[self.hash_of[page]] = page in self.minor
        if len(self.dropped) > self.size:  # no retention would have kept an older one
            self.dropped.popitem(last=False)
        self._uncache(page)
        return page

    def _uncache(self, page: int) -> None:
        del self.cached[page], self.by_hash[self.hash_of.pop(page)]
        self.minor.pop(page, None)
        self.shared.discard(page)
