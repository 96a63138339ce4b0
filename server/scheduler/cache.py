"""Page tables and the prefix cache, over one pool per cache group."""

from array import array
from collections import Counter
from collections.abc import Callable
from hashlib import sha256
from math import ceil

import numpy as np

from tailrace.server.scheduler.layout import Layout
from tailrace.server.scheduler.pool import PagePool, Retention
from tailrace.server.scheduler.sequence import NO_PAGES, Sequence

# What finished sequences keep at first, where memory costs only once it is touched.
RETAINED_TOKENS = 32_768
RETAINED_SEQUENCES = 4  # as long as the longest so far, if that is more
RETAINED_MINOR_TOKENS = 4096
SHORT_TOKENS = 1024  # the pages of a shorter sequence are minor until they are shared
SNAPSHOT_TOKENS = 512  # a recurrent state is worth keeping about this often


class PagedCache:
    def __init__(self, layout: Layout, prefix_caching: bool):
        self.groups = layout.groups
        self.pools = [PagePool(size) for size in layout.pages]
        self.page_size = layout.groups[0].page_size
        self.step_tokens = layout.step_tokens
        self.prefix_caching = prefix_caching
        self.sliding = [index for index, group in enumerate(self.groups) if group.slides]
        self.recurrent = [index for index, group in enumerate(self.groups) if group.kind == "recurrent"]
        self.attending = [
            index for index, group in enumerate(self.groups) if group.kind in ("full", "window")
        ]
        if layout.sparing:
            for group, pool in enumerate(self.pools):
                unit = self._tokens_per_page(group)
                pool.retention = Retention(RETAINED_TOKENS // unit, RETAINED_MINOR_TOKENS // unit)

    @property
    def usage(self) -> float:
        return max(len(pool.holders) / pool.size for pool in self.pools)

    def has(self, group: int, page_hash: bytes) -> bool:
        return page_hash in self.pools[group].by_hash

    def match(self, sequence: Sequence) -> int:
        """How many leading pages of tokens every group can supply. The last token is always computed."""
        if not self.prefix_caching or sequence.unscored:
            return 0
        common, pages = self.reach(sequence, self.has)
        sequence.fork = common * self.page_size
        return pages

    def reach(self, sequence: Sequence, has: Callable[[int, bytes], bool]) -> tuple[int, int]:
        """How many leading pages the full groups have, and at how many of those all groups can resume."""
        common = (len(sequence.tokens) - 1) // self.page_size
        hashes = self._hashes(sequence, common)
        for group in self.attending:
            if group not in self.sliding:
                common = next((index for index in range(common) if not has(group, hashes[index])), common)
        pages = common
        while not all(
            has(group, hashes[index])
            for group in self.sliding
            for index in reversed(range(self.groups[group].first_page(pages * self.page_size), pages))
        ):
            pages -= 1
        return common, pages

    def has_room(self, sequence: Sequence, held: Counter[int], running: int, owed_tokens: int) -> bool:
        """Whether the pools can see a sequence, which holds some pages by group, through its known tokens.

        It would soon be preempted unless others can finish their prompts, and each take one more page.
        """
        length = sequence.computed + sequence.gap
        for index, (group, pool) in enumerate(zip(self.groups, self.pools, strict=True)):
            headroom = running + (0 if group.slides else owed_tokens // self.page_size)
            needed = group.peak_pages(length, self.step_tokens) - held[index] + headroom
            if group.kind != "cross" and pool.available < needed:
                return False
        return True

    def admit(self, sequence: Sequence, hit: int, running: int, owed_tokens: int) -> bool:
        """Takes the matched pages, if there is room for the sequence."""
        source_pages = ceil(len(sequence.request.encoder_prompt) / self.page_size)
        width = max(ceil(sequence.limit / self.page_size), source_pages)
        sequence.table = np.zeros((len(self.groups), width), np.int32)
        sequence.computed = hit * self.page_size
        sequence.reserved = sequence.published = hit
        sequence.kept_from = [group.first_page(sequence.computed) for group in self.groups]
        held: Counter[int] = Counter()
        for group in self.attending + self.recurrent:
            first, pool = sequence.kept_from[group], self.pools[group]
            sequence.table[group, first:hit] = [pool.share(page) for page in sequence.hashes[first:hit]]
            held[group] = hit - first
        fits = self.has_room(sequence, held, running, owed_tokens)
        if fits and source_pages:  # last, since it promises others that the encoder will run
            fits = self._take_cross_pages(sequence, source_pages)
        if not fits:
            self.release(sequence)
        return fits

    def cut(self, sequence: Sequence, end: int) -> int:
        """Ends a chunk on a page boundary where that leaves a recurrent state worth resuming from."""
        if not (self.recurrent and self.prefix_caching):
            return end
        boundary = min(end, len(sequence.tokens) - 1) // self.page_size * self.page_size
        return min(stop for stop in (sequence.fork, boundary, end) if stop > sequence.computed)

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Provides the pages for a step up to `end`, or takes none."""
        pages = ceil(end / self.page_size)
        if pages <= sequence.reserved:
            return True
        firsts = [
            {"recurrent": pages - 1, "cross": pages}.get(group.kind, sequence.reserved)
            for group in self.groups
        ]
        if any(pool.available < pages - first for pool, first in zip(self.pools, firsts, strict=True)):
            return False
        for pool, row, first in zip(self.pools, sequence.table, firsts, strict=True):
            row[first:pages] = [pool.allocate() for _ in range(first, pages)]
        sequence.reserved = pages
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers full attention pages. They may be shared within the step that fills them."""
        full = min(sequence.computed, len(sequence.tokens)) // self.page_size
        if full > sequence.published and self.prefix_caching:
            hashes = self._hashes(sequence, full)
            for group in self.attending:
                for index in range(sequence.published, full):
                    self.pools[group].publish(int(sequence.table[group, index]), hashes[index])
            sequence.published = full

    def settle(self, sequence: Sequence) -> None:
        """Between two chunks: offers what the first one left, and gives back what the second won't read."""
        if not self.sliding:
            return
        self.publish(sequence)
        self._snapshot(sequence)
        for group in self.sliding:
            self._give_back(sequence, group, self.groups[group].first_page(sequence.computed))

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self._snapshot(sequence)
        for group in range(len(self.groups)):
            self._give_back(sequence, group, sequence.table.shape[1])
        sequence.table, sequence.computed = NO_PAGES, 0

    def _take_cross_pages(self, sequence: Sequence, count: int) -> bool:
        """Each depends on the whole of the encoder's prompt, so a sequence shares all of them or none."""
        group = next(index for index, group in enumerate(self.groups) if group.kind == "cross")
        pool, root = self.pools[group], self._root_hash(sequence)
        hashes = [b"%b%d" % (root, index) for index in range(count)]
        sequence.needs_encoding = not all(page_hash in pool.by_hash for page_hash in hashes)
        if sequence.needs_encoding and pool.available < count:
            return False
        for index, page_hash in enumerate(hashes):
            page = sequence.table[group, index] = (
                pool.allocate() if sequence.needs_encoding else pool.share(page_hash)
            )
            if self.prefix_caching:
                pool.publish(page, page_hash)
        return True

    def _snapshot(self, sequence: Sequence) -> None:
        """Offers the recurrent state at a page boundary. Only later steps may read it."""
        pages, rest = divmod(sequence.computed, self.page_size)
        if rest or not self.prefix_caching or not 0 < sequence.computed <= len(sequence.tokens):
            return
        for group in self.recurrent:
            hashes = self._hashes(sequence, pages)
            self.pools[group].publish(int(sequence.table[group, pages - 1]), hashes[pages - 1])
            if sequence.computed - self.page_size > len(sequence.request.prompt):
                self.pools[group].forget(hashes[pages - 2])  # a reply keeps only its latest snapshot

    def _give_back(self, sequence: Sequence, group: int, stop: int) -> None:
        if stop > sequence.kept_from[group]:
            pages = sequence.table[group, sequence.kept_from[group] : stop]
            pool, length = self.pools[group], len(sequence.tokens) + len(sequence.request.encoder_prompt)
            wanted = RETAINED_SEQUENCES * length // self._tokens_per_page(group)
            pool.retention.pages = max(pool.retention.pages, wanted)
            # The last first: a prefix is useless without its beginning, which is thus evicted last.
            for page in filter(None, reversed(pages.tolist())):
                pool.release(page, short=length < SHORT_TOKENS)
            pages[:] = 0
            sequence.kept_from[group] = stop

    def _tokens_per_page(self, group: int) -> int:
        """Half a snapshot's spacing, since a prompt that is computed beside streams leaves more of them."""
        return SNAPSHOT_TOKENS // 2 if group in self.recurrent else self.page_size

    def _root_hash(self, sequence: Sequence) -> bytes:
        """Of all that a page depends on beside the sequence's tokens."""
        request = sequence.request
        source = array("i", request.encoder_prompt).tobytes()
        return sha256(
            b"%d:%d:%b%b" % (sequence.rotary_offset, len(source), source, request.cache_salt)
        ).digest()

    def _hashes(self, sequence: Sequence, pages: int) -> list[bytes]:
        """A page's hash covers every token up to the page's end."""
        hashes = sequence.hashes
        for index in range(len(hashes), pages):
            previous = hashes[-1] if hashes else self._root_hash(sequence)
            tokens = array("i", sequence.tokens[index * self.page_size : (index + 1) * self.page_size])
            # The tag keeps a salt from spelling out a page and standing in for it.
            hashes.append(sha256(b"page%b%b" % (previous, tokens.tobytes())).digest())
        return hashes
