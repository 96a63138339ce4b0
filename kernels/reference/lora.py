"""A linear layer with low-rank adapters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.kernels.interface.lora import Lora, LowRank


@dataclass(frozen=True)
class PlainLora(Lora):
    updates: list[LowRank]


def pack_lora(updates: Sequence[LowRank], device: torch.device, dtype: torch.dtype) -> Lora:
    return PlainLora([LowRank(down.to(device, dtype), up.to(device, dtype)) for down, up in updates])


def add_lora(products: Tensor, x: Tensor, lora: Lora, adapters: Tensor) -> Tensor:
    assert isinstance(lora, PlainLora)
    for adapter, (down, up) in enumerate(lora.updates, 1):
        own = adapters == adapter
        products[own] += x[own].float() @ down.float().T @ up.float().T
    return products
