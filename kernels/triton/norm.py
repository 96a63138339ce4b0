"""RMSNorm and LayerNorm, fused with the residual sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import Norm
from tailrace.kernels.triton.gpu import Gpu, await_inputs


@triton.jit
def own_runs(block: tl.tensor, PER_ROW: tl.constexpr, RUNS: tl.constexpr) -> tl.tuple:
    """Rows are cut into runs, such as heads. Returns each run's row, and its place there."""
    run = block * RUNS + tl.arange(0, RUNS)[:, None]
    return (run // PER_ROW).to(tl.int64), run % PER_ROW


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    out: tl.tensor, rows: int, x: tl.tensor, x_stride: int,
    update: tl.tensor, update_stride: int, scale: float, weight: tl.tensor, bias: tl.tensor, eps: float,
    CENTERED: tl.constexpr, SIZE: tl.constexpr, PER_ROW: tl.constexpr,
    RUNS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    row, run = own_runs(tl.program_id(0), PER_ROW, RUNS)
    inner = tl.arange(0, COLUMNS)[None, :]
    column = run * SIZE + inner
    live = (row < rows) & (inner < SIZE)
    gain = tl.load(weight + inner, inner < SIZE)
    values = tl.load(x + row * x_stride + column, live, 0.0).to(tl.float32)
    if update is not None:
        values += scale * tl.load(update + row * update_stride + column, live, 0.0).to(tl.float32)
        # Threads may hold copies of one element, and all must have read it before one writes it.
        tl.debug_barrier()
        tl.store(x + row * x_stride + column, values, live)
    if CENTERED:
        values = tl.where(live, values - tl.sum(values, 1)[:, None] / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / SIZE + eps) * gain
    if bias is not None:
        values += tl.load(bias + inner, inner < SIZE)
    tl.store(out + row * (PER_ROW * SIZE) + column, values, live)


def add_norm(
    gpu: Gpu, x: Tensor, update: Tensor | None, scale: float, norm: Norm, dtype: torch.dtype
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    size = len(norm.weight)
    runs, columns = gpu.runs_per_program(size), triton.next_power_of_2(size)
    gpu.launch(
        norm_kernel, (triton.cdiv(x.numel() // size, runs),),
        out, len(x), x, x.stride(0), update, 0 if update is None else update.stride(0), float(scale),
        norm.weight, norm.bias, float(norm.eps),
        CENTERED=norm.centered, SIZE=size, PER_ROW=x.shape[1] // size, RUNS=runs, COLUMNS=columns,
        num_warps=min(max(columns // 256, 4), 16),
    )  # fmt: skip
    return out
