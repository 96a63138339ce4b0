"""A linear layer with low-rank adapters: the plain product, two thin ones, and the activation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import IDENTITY, Linear
from tailrace.kernels.interface.lora import Lora, LowRank
from tailrace.kernels.triton.gpu import Gpu, await_inputs, dot
from tailrace.kernels.triton.linear import project
from tailrace.kernels.triton.pointwise import finish

SIDE = 16  # the least that the matrix units take: a tile's rows, and its ranks
LENGTH = 128  # a tile's inputs, or its outputs


@dataclass(frozen=True)
class DeviceLora(Lora):
    """Padded with zeros to the largest rank."""

    down: Tensor  # [adapters, rank, inputs]
    up: Tensor  # [adapters, outputs, rank]


def pack_lora(updates: Sequence[LowRank], device: torch.device, dtype: torch.dtype) -> Lora:
    rank = triton.cdiv(max(len(update.down) for update in updates), SIDE) * SIDE
    downs = torch.zeros(len(updates), rank, updates[0].down.shape[1], device=device, dtype=dtype)
    ups = downs.new_zeros(len(updates), len(updates[0].up), rank)
    for index, (down, up) in enumerate(updates):
        downs[index, : len(down)], ups[index, :, : len(down)] = down, up
    return DeviceLora(downs, ups)


@triton.jit(do_not_specialize=["rows", "adapters", "named"])
def lora_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: int, rows: int, adapters: tl.tensor, named: tl.tensor,
    weights: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ADDS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies those rows of a tile that take this program's adapter."""
    if DEPENDENT:
        await_inputs()
    row, adapter = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(2).to(tl.int64)
    place = row if named is None else tl.load(named + row, row < rows, 0)
    own = tl.load(adapters + place, row < rows, 0) == adapter + 1
    if tl.sum(own.to(tl.int32)) == 0:
        return
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        column = start + tl.arange(0, DEPTH)
        inputs = tl.load(x + row[:, None] * x_stride + column, own[:, None] & (column < INPUTS), 0.0)
        places = weights + (adapter * OUTPUTS + output) * INPUTS + column[:, None]
        total = dot(inputs, tl.load(places, (output < OUTPUTS) & (column[:, None] < INPUTS), 0.0), total)
    targets, live = out + row[:, None] * OUTPUTS + output, own[:, None] & (output < OUTPUTS)
    if ADDS:
        total += tl.load(targets, live).to(tl.float32)
    tl.store(targets, total, live)


def lora_linear(
    gpu: Gpu, x: Tensor, linear: Linear, lora: Lora, adapters: Tensor, named: Tensor | None, float32: bool
) -> Tensor:
    assert isinstance(lora, DeviceLora)

    def multiply(out: Tensor, x: Tensor, weights: Tensor, columns: int, depth: int, adds: bool) -> None:
        count, outputs, inputs = weights.shape
        gpu.launch(
            lora_kernel, (triton.cdiv(len(x), SIDE), triton.cdiv(outputs, columns), count),
            out, x, x.stride(0), len(x), adapters, named, weights,
            INPUTS=inputs, OUTPUTS=outputs, ADDS=adds, ROWS=SIDE, COLUMNS=columns, DEPTH=depth,
        )  # fmt: skip

    products = project(gpu, x, replace(linear, outputs=lora.up.shape[1], activation=IDENTITY), float32)
    ranks = x.new_empty(len(x), lora.down.shape[1])
    multiply(ranks, x, lora.down, SIDE, LENGTH, adds=False)
    multiply(products, ranks, lora.up, LENGTH, SIDE, adds=True)
    return finish(gpu, products[None], None, linear.activation, products.dtype)
