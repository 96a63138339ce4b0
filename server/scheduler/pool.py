"""The pages of one cache group."""

from collections import OrderedDict


class PagePool:
    """Each page is held by sequences, cached under its hash, or free. Page 0 stands for none."""

    def __init__(self, size: int):
        self.size = size
        self.holders: dict[int, int] = {}
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently held first
        self.freed: list[int] = []
        self.touched = 0  # higher pages were never handed out, so they take no RAM
        self.by_hash: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def allocate(self) -> int:
        if self.freed:
            page = self.freed.pop()
        elif self.touched < self.size:
            page = self.touched = self.touched + 1
        else:
            page, _ = self.cached.popitem(last=False)
            del self.by_hash[self.hash_of.pop(page)]
        self.holders[page] = 1
        return page

    def share(self, page_hash: bytes) -> int:
        page = self.by_hash[page_hash]
        self.cached.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1
        return page

    def release(self, page: int) -> None:
        if others := self.holders.pop(page) - 1:
            self.holders[page] = others
        elif page in self.hash_of:
            self.cached[page] = None
        else:
            self.freed.append(page)

    def publish(self, page: int, page_hash: bytes) -> None:
        if page_hash not in self.by_hash and page not in self.hash_of:
            self.by_hash[page_hash] = page
            self.hash_of[page] = page_hash

    def forget(self, page_hash: bytes) -> None:
        """Frees the page cached under this hash, if there is one and nobody holds it."""
        if (page := self.by_hash.get(page_hash, 0)) in self.cached:
            del self.cached[page], self.by_hash[page_hash], self.hash_of[page]
            self.freed.append(page)
