"""Moves pages between the caches and the folder, on threads of its own."""

import errno
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from hashlib import sha256
from math import ceil
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from tailrace.server.engine.executor import Executor
from tailrace.server.engine.prompt_cache.folder import HEADER, TRIMMED_SHARE, PageFolder, file_bytes
from tailrace.server.engine.transfer import fence
from tailrace.server.messages import EngineConfig, EngineError
from tailrace.server.scheduler.disk import Offer, Page
from tailrace.server.scheduler.pool import PagePool

DEFAULT_BYTES = 10 << 30
READERS = 4
HUGE_PAGE = 2 << 20
PREPARED_TOKENS = 8192
MOST_WRITES = 4096  # steps' worth of offers that may wait for a slow disk
FLUSH_SECONDS = 3  # how long an engine that is told to stop goes on writing

log = logging.getLogger("tailrace")


def open_folder(config: EngineConfig) -> PageFolder:
    assert config.prompt_cache_dir
    if config.tensor_parallel_size > 1 or not config.enable_prefix_caching:
        raise EngineError("--prompt-cache-dir needs prefix caching, and a model that is on one device.")
    parent = Path(config.prompt_cache_dir).expanduser().absolute()
    folder = PageFolder(parent, config.prompt_cache_bytes or DEFAULT_BYTES)
    try:
        folder.create()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # which may pass
            raise EngineError(f"Cannot keep the prompt cache in {parent}: {error.strerror}.") from error
    return folder


class Staging:
    """One page of a group, all its layers end to end, as the image of a file."""

    def __init__(self, layers: list[Tensor]):
        """The layers are bytes, [pages, bytes per page]."""
        self.layers, device = layers, layers[0].device
        sizes = [layer.shape[1] for layer in layers]
        # Within huge pages, which numpy asks for from 4 MiB up, direct I/O takes half the time.
        size = file_bytes(sum(sizes))
        memory = np.zeros(size + 2 * HUGE_PAGE, np.uint8)
        image = memory[-memory.ctypes.data % HUGE_PAGE :][:size]
        self.image = image.data
        self.parts = list(torch.from_numpy(image)[HEADER.size :][: sum(sizes)].split(sizes))
        # On a stream of their own, copies and steps do not wait for each other.
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def gather(self, page: int) -> None:
        with self.stream or nullcontext():
            torch._foreach_copy_(self.parts, [layer[page] for layer in self.layers])

    def scatter(self, page: int) -> None:
        with self.stream or nullcontext():
            torch._foreach_copy_([layer[page] for layer in self.layers], self.parts)


class PageStore:
    def __init__(self, folder: PageFolder, identity: bytes, executor: Executor, pools: list[PagePool]):
        self.folder, self.identity, self.pools = folder, identity, pools
        self.device = executor.kernels.device
        groups = [
            [executor.caches[spec].flatten(1).view(torch.uint8) for spec in group]
            for group in executor.model.cache_groups
        ]
        self.capacity = int(folder.limit * TRIMMED_SHARE)
        self.byte_seconds = 0.0
        self.writer, self.restorer, self.readers = map(ThreadPoolExecutor, (1, 1, READERS))
        self.outgoing, *self.incoming = ([*map(Staging, groups)] for _ in range(1 + READERS))
        if sum(len(staging.image) for staging in self.outgoing) > self.capacity:
            log.warning("--prompt-cache-bytes is %d, too few for one page of this model.", folder.limit)
        self.warned = False
        self.writes: deque[Future[None]] = deque([self.writer.submit(self._recount)])
        # Touching fresh memory takes longer than reading into it, so one long prompt's is touched now.
        for layers, group in zip(groups, executor.layout.groups, strict=True):
            pages = group.peak_pages(min(PREPARED_TOKENS, executor.layout.max_model_len), 1)
            list(self.readers.map(Tensor.zero_, [layer[1 : 1 + pages] for layer in layers]))

    def has(self, group: int, page_hash: bytes) -> bool:
        return self.folder.has(self._key(group, page_hash))

    def read(self, pages: list[Page]) -> Future[list[Page]]:
        # A step in flight may still write to a page that an aborted sequence has left.
        return self.restorer.submit(self._read_all, pages, fence(self.device))

    def write(self, offers: list[Offer]) -> None:
        while self.writes and self.writes[0].done():
            self.writes.popleft().result()
        if len(self.writes) < MOST_WRITES:
            self.writes.append(self.writer.submit(self._write, offers, fence(self.device)))

    def flush(self) -> None:
        wait(self.writes.copy(), FLUSH_SECONDS)

    def _key(self, group: int, page_hash: bytes) -> bytes:
        return sha256(b"%b%b%d" % (self.identity, page_hash, group)).digest()

    def _read_all(self, pages: list[Page], wait_for_steps: Callable[[], None]) -> list[Page]:
        """Each thread takes a run of pages, so that they do not all fault in the same memory."""
        wait_for_steps()
        started, share = perf_counter(), ceil(len(pages) / READERS)
        runs = [pages[start : start + share] for start in range(0, len(pages), share)]
        good = [page for run in self.readers.map(self._read, runs, self.incoming) for page in run]
        size = sum(len(self.outgoing[page.group].image) for page in pages)
        self.byte_seconds = (self.byte_seconds + (perf_counter() - started) / size) / 2
        return good

    def _read(self, pages: list[Page], incoming: list[Staging]) -> list[Page]:
        good = []
        for page in pages:
            if self.folder.read(self._key(page.group, page.hash), incoming[page.group].image):
                incoming[page.group].scatter(page.number)
                good.append(page)
        return good

    def _write(self, offers: list[Offer], wait_for_steps: Callable[[], None]) -> None:
        wait_for_steps()
        try:
            for (group, page_hash, number), allocations, used in offers:
                key, staging = self._key(group, page_hash), self.outgoing[group]
                if not self.folder.touch(key, used) and number:
                    staging.gather(number)
                    if self.pools[group].allocations[number] == allocations:
                        self.folder.write(key, staging.image, used)
        except OSError as error:
            self._warn(error)

    def _recount(self) -> None:
        """The limit may be lower than it was."""
        try:
            self.folder.trim()
        except OSError as error:
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        if not self.warned:
            log.warning("Cannot write to the prompt cache in %s: %s.", self.folder.path, error.strerror)
        self.warned = True
