"""Memory on huge pages, which take RAM only once they are touched."""

import math
import mmap
import threading
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

REGION = 256 << 20
ALIGNMENT = 4096


class Arena:
    """Hands out zeroed memory in address order, so that a step reads its weights as one stream."""

    def __init__(self) -> None:
        self.rest = np.empty(0, np.uint8)
        self.lock = threading.Lock()

    def take(self, size: int) -> np.ndarray:
        with self.lock:
            if size > len(self.rest):
                region = mmap.mmap(-1, max(size, REGION), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                with suppress(AttributeError, OSError):  # not every system has huge pages
                    region.madvise(mmap.MADV_HUGEPAGE)
                self.rest = np.frombuffer(region, np.uint8)
            taken, self.rest = self.rest[:size], self.rest[size + -size % ALIGNMENT :]
        return taken

    def zeros(self, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.from_numpy(self.take(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)


class Workspace:
    """A recording's activations. Once Python drops a tensor no later stage can name it, so its memory
    is used again while it is still in the processor's cache."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.buffers: dict[int, np.ndarray] = {}  # by address
        self.free: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # by size

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        buffer = self.free[size].pop() if self.free[size] else self.arena.take(size)
        self.buffers[buffer.ctypes.data] = buffer
        loan = buffer.view()
        weakref.finalize(loan, self.free[size].append, buffer)
        return torch.from_numpy(loan).view(dtype).view(shape)

    def hold(self, tensor: Tensor) -> Tensor:
        """The same memory, kept alive without keeping it from later stages."""
        buffer = self.buffers.get(tensor.untyped_storage().data_ptr())
        if buffer is None:
            return tensor
        alias = torch.from_numpy(buffer).view(tensor.dtype)
        return alias.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
