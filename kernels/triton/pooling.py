"""One row for each text, from its tokens' rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import Pooling
from tailrace.kernels.triton.gpu import Gpu, await_inputs

COLUMNS = 128


@triton.jit(do_not_specialize=["starts", "ends"])
def pool_kernel(
    out: tl.tensor, x: tl.tensor, stride: int, starts: tl.tensor, ends: tl.tensor, POOLING: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    text, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = tl.load(starts + text), tl.load(ends + text)
    if POOLING == "first":
        end = tl.minimum(end, start + 1)
    elif POOLING == "last":
        start = tl.maximum(start, end - 1)
    NOTHING: tl.constexpr = float("-inf") if POOLING == "max" else 0.0
    pooled = tl.full((ROWS, COLUMNS), NOTHING, tl.float32)
    for first in range(start, end, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        live = (row < end) & (column < WIDTH)
        values = tl.load(x + row.to(tl.int64) * stride + column, live, NOTHING).to(tl.float32)
        if POOLING == "weighted_mean":
            values *= 2.0 * (row - start + 1) / (end - start + 1)
        pooled = tl.maximum(pooled, values) if POOLING == "max" else pooled + values
    count = tl.maximum(end - start, 1).to(tl.float32)
    if POOLING == "max":
        result = tl.where(end > start, tl.max(pooled, 0), 0.0)
    else:
        result = tl.sum(pooled, 0) / (tl.sqrt(count) if POOLING == "mean_sqrt_len" else count)
    tl.store(out + text.to(tl.int64) * WIDTH + column, result, column < WIDTH)


def pool(gpu: Gpu, x: Tensor, pooling: Pooling, starts: Tensor, ends: Tensor) -> Tensor:
    out = x.new_empty(len(starts), x.shape[1], dtype=torch.float32)
    gpu.launch(
        pool_kernel, (len(out), triton.cdiv(x.shape[1], COLUMNS)), out, x, x.stride(0), starts, ends,
        POOLING=pooling, WIDTH=x.shape[1], ROWS=32, COLUMNS=COLUMNS,
    )  # fmt: skip
    return out
