"""Moves small arrays between host and device without ever making the host wait."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    # torch reuses a pinned block only after its copy has run, so the array may change at once.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """The result may be read once a later fence has passed."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def fence(device: torch.device) -> Callable[[], None]:
    """Returns a function that waits for everything launched so far, and for nothing launched later."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record()
    return event.synchronize


class Mirror:
    """A static int32 buffer that the host writes through numpy. Unless staged, both sides are one memory."""

    def __init__(self, shape: tuple[int, ...], device: torch.device, staged: bool):
        self.array = np.zeros(shape, np.int32)
        self.staged = staged
        if staged:
            self.tensor = torch.zeros(shape, dtype=torch.int32, device=device)
        else:
            self.tensor = torch.from_numpy(self.array)

    def push(self, region: Any = ...) -> None:
        if self.staged:
            self.tensor[region] = upload(self.array[region], self.tensor.device)
