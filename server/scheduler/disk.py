"""Which pages go to the prompt cache on disk, and when they come back. A store moves the bytes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from time import time_ns
from typing import NamedTuple, Protocol

from tailrace.server.scheduler.cache import SNAPSHOT_TOKENS, PagedCache
from tailrace.server.scheduler.costs import StepCosts
from tailrace.server.scheduler.sequence import Sequence

BRIEF_SECONDS = 0.05  # a read this short is never weighed against computing
RETRY = 0.9  # each read that is turned down makes the disk seem faster, so that it is measured again
PAGE_NANOSECONDS = 1000  # how much older each page seems than the one before it


class Page(NamedTuple):
    group: int
    hash: bytes
    number: int  # in the group's pool; 0 if it is not in memory


class Offer(NamedTuple):
    """Nothing holds the page. A copy of it is good if its pool still counts this many allocations."""

    page: Page
    allocations: int
    used: int  # nanoseconds since the epoch


class Store(Protocol):
    capacity: int  # bytes
    byte_seconds: float  # what reading has lately taken

    def has(self, group: int, page_hash: bytes) -> bool: ...

    def read(self, pages: list[Page]) -> Future[list[Page]]:
        """Fills the pages in the background. The result is those that are good."""

    def write(self, offers: list[Offer]) -> None:
        """Stores the pages in the background, or notes their use if it has them."""

    def flush(self) -> None: ...


class DiskTier:
    def __init__(self, cache: PagedCache, costs: StepCosts, store: Store):
        self.cache, self.costs, self.store = cache, costs, store
        self.reads: dict[Future[list[Page]], tuple[Sequence, list[Page]]] = {}  # with the pages they hold
        # The end of a sequence that outgrows the store would only push out what precedes it.
        page_bytes = sum(cache.groups[group].page_bytes for group in cache.attending)
        self.most_pages = store.capacity // max(page_bytes, 1)

    def is_reading(self, sequence: Sequence) -> bool:
        return any(reader is sequence for reader, _ in self.reads.values())

    def restore(self, sequence: Sequence, hit: int, running: int, owed_tokens: int) -> bool:
        """Starts to read what the disk adds to a hit, if that pays and the sequence then has room."""
        cache = self.cache
        if sequence.restored or sequence.unscored:
            return False
        _, reach = cache.reach(sequence, self._has)
        if reach <= hit:
            return False
        present: list[Page] = []
        missing: list[Page] = []
        for index, (group, pool) in enumerate(zip(cache.groups, cache.pools, strict=True)):
            for page_hash in sequence.hashes[group.first_page(reach * cache.page_size) : reach]:
                number = pool.by_hash.get(page_hash, 0)
                (present if number else missing).append(Page(index, page_hash, number))
        if not self._pays(missing, hit, reach):
            return False
        for page in present:
            cache.pools[page.group].share(page.hash)
        if not cache.has_room(sequence, Counter(page.group for page in present), running, owed_tokens):
            self._release(present)
            return False
        missing = [page._replace(number=cache.pools[page.group].allocate()) for page in missing]
        self.reads[self.store.read(missing)] = sequence, present + missing
        sequence.restored = True
        return True

    def collect(self) -> bool:
        """Hands the pages that have been read to the prefix cache. Returns whether any read has ended."""
        ended = [read for read in self.reads if read.done()]
        for read in ended:
            for page in read.result():
                self.cache.pools[page.group].publish(page.number, page.hash)
            self._release(self.reads.pop(read)[1])
        return bool(ended)

    def save(self, sequences: Iterable[Sequence], ending: bool = False) -> None:
        """Offers their new pages. Every step that has been scheduled must have been launched."""
        offers = []
        for sequence in sequences:
            sequence.first_saved = sequence.first_saved or time_ns()
            for group, index in self._unsaved(sequence, ending):
                pool, page_hash = self.cache.pools[group], sequence.hashes[index]
                page = Page(group, page_hash, pool.by_hash.get(page_hash, 0))
                # A prefix is useless without its beginning, which is thus evicted last.
                used = sequence.first_saved - index * PAGE_NANOSECONDS
                offers.append(Offer(page, pool.allocations[page.number], used))
        if offers:
            self.store.write(offers)

    def _unsaved(self, sequence: Sequence, ending: bool) -> Iterator[tuple[int, int]]:
        """Groups and indices. Hits are among them, so that the store learns what is in use."""
        pages = min(sequence.published, len(sequence.hashes), self.most_pages)
        for index in range(sequence.saved, pages):
            sequence.saved = index + 1
            yield from ((group, index) for group in self.cache.attending)
        for group in self.cache.recurrent:
            yield from ((group, index) for index in self._snapshots(sequence, group, pages, ending))

    def _snapshots(self, sequence: Sequence, group: int, pages: int, ending: bool) -> Iterator[int]:
        """States are large, so only some are saved: a few along the prompt, and where others may resume."""
        size, cached = self.cache.page_size, self.cache.pools[group].by_hash
        prompt_pages = (len(sequence.request.prompt) - 1) // size
        unsaved = range(sequence.saved_state, pages if ending else min(pages, prompt_pages))
        ends = [index + 1 for index in unsaved if sequence.hashes[index] in cached]
        for end in ends:
            resumed = end in (prompt_pages, sequence.fork // size) or (ending and end == ends[-1])
            if resumed or (end - sequence.saved_state) * size >= SNAPSHOT_TOKENS:
                sequence.saved_state = end
                yield end - 1

    def _has(self, group: int, page_hash: bytes) -> bool:
        return self.cache.has(group, page_hash) or self.store.has(group, page_hash)

    def _pays(self, pages: list[Page], hit: int, reach: int) -> bool:
        start, end = hit * self.cache.page_size, reach * self.cache.page_size
        computing = (end - start) * self.costs.row_work((start + end) / 2) * self.costs.row_seconds
        reading = sum(self.cache.groups[page.group].page_bytes for page in pages) * self.store.byte_seconds
        if reading <= max(computing, BRIEF_SECONDS):
            return True
        self.store.byte_seconds *= RETRY
        return False

    def _release(self, pages: list[Page]) -> None:
        for page in reversed(pages):
            self.cache.pools[page.group].release(page.number)
