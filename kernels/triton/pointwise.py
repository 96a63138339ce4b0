"""Gathers, sums and activations. All arithmetic is in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import Activation
from tailrace.kernels.triton.gpu import Gpu, await_inputs


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def activate(x: tl.tensor, up: tl.tensor, limit: float, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.maximum(x, 0.0)
    elif KIND == "sigmoid":
        x = tl.sigmoid(x)
    elif KIND == "tanh":
        x = tanh(x)
    elif KIND == "soft_cap":
        x = limit * tanh(x / limit)
    elif KIND == "clamped_swiglu":
        x = tl.minimum(x, limit)
        x *= tl.sigmoid(1.702 * x)
        up = tl.minimum(tl.maximum(up, -limit), limit) + 1
    return x * up


@triton.jit
def own_tile(rows: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


def fill(gpu: Gpu, kernel: triton.JITFunction, out: Tensor, *args: Any, **options: Any) -> Tensor:
    """Launches a kernel over the tiles of `out`."""
    rows, width = out.shape
    columns = min(triton.next_power_of_2(width), gpu.tile_elements)
    height = gpu.runs_per_program(columns)
    grid = triton.cdiv(rows, height), triton.cdiv(width, columns)
    gpu.launch(kernel, grid, out, rows, *args, WIDTH=width, ROWS=height, COLUMNS=columns, **options)
    return out


@triton.jit(do_not_specialize=["rows", "ids"])
def gather_kernel(
    out: tl.tensor, rows: int, table: tl.tensor, stride: int, ids: tl.tensor, scale: float,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    row, column, live = own_tile(rows, WIDTH, ROWS, COLUMNS)
    source = tl.load(ids + row, row < rows, 0).to(tl.int64)
    values = tl.load(table + source * stride + column, live).to(tl.float32)
    tl.store(out + row * WIDTH + column, values * scale, live)


def gather(gpu: Gpu, table: Tensor, ids: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    out = table.new_empty(len(ids), table.shape[1], dtype=dtype)
    return fill(gpu, gather_kernel, out, table, table.stride(0), ids, float(scale))


@triton.jit(do_not_specialize=["rows"])
def add_kernel(
    out: tl.tensor, rows: int, x: tl.tensor, x_stride: int, x_scale: float,
    y: tl.tensor, y_stride: int, y_scale: float,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    row, column, live = own_tile(rows, WIDTH, ROWS, COLUMNS)
    first = tl.load(x + row * x_stride + column, live).to(tl.float32)
    second = tl.load(y + row * y_stride + column, live).to(tl.float32)
    tl.store(out + row * WIDTH + column, first * x_scale + second * y_scale, live)


def add(gpu: Gpu, x: Tensor, y: Tensor, x_scale: float, y_scale: float) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.float32)
    return fill(gpu, add_kernel, out, x, x.stride(0), float(x_scale), y, y.stride(0), float(y_scale))


@triton.jit(do_not_specialize=["rows"])
def gate_kernel(
    out: tl.tensor, rows: int, x: tl.tensor, x_stride: int, gates: tl.tensor, gate_stride: int, limit: float,
    KIND: tl.constexpr, GATE_STEP: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    row, column, live = own_tile(rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + row * x_stride + column, live).to(tl.float32)
    opening = tl.load(gates + row * gate_stride + column * GATE_STEP, live).to(tl.float32)
    tl.store(out + row * WIDTH + column, activate(opening, values, limit, KIND), live)


def gate(gpu: Gpu, x: Tensor, gates: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    return fill(
        gpu, gate_kernel, x.new_empty(x.shape, dtype=dtype), x, x.stride(0), gates, gates.stride(0),
        float(activation.limit), KIND=activation.kind, GATE_STEP=int(gates.shape[1] > 1),
    )  # fmt: skip


@triton.jit
def sum_terms(
    terms: tl.tensor, bias: tl.tensor, row: tl.tensor, column: tl.tensor, live: tl.tensor, rows: int,
    TERMS: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.load(terms + row * STRIDE + column, live).to(tl.float32)
    for term in tl.static_range(1, TERMS):
        total += tl.load(terms + (term * rows + row) * STRIDE + column, live).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + column, column < STRIDE)
    return total


@triton.jit(do_not_specialize=["rows"])
def finish_kernel(
    out: tl.tensor, rows: int, terms: tl.tensor, bias: tl.tensor, limit: float,
    KIND: tl.constexpr, GATED: tl.constexpr, TERMS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    row, column, live = own_tile(rows, WIDTH, ROWS, COLUMNS)
    x = sum_terms(terms, bias, row, column, live, rows, TERMS, WIDTH * (1 + GATED))
    up = sum_terms(terms, bias, row, column + WIDTH, live, rows, TERMS, WIDTH * 2) if GATED else 1.0
    tl.store(out + row * WIDTH + column, activate(x, up, limit, KIND), live)


def finish(
    gpu: Gpu, terms: Tensor, bias: Tensor | None, activation: Activation, dtype: torch.dtype
) -> Tensor:
    """activation(terms.sum(0) + bias), for contiguous terms of [count, rows, columns]."""
    count, rows, columns = terms.shape
    if count == 1 and bias is None and activation.kind == "identity" and not activation.gated:
        return terms[0]
    out = terms.new_empty(rows, columns // 2 if activation.gated else columns, dtype=dtype)
    return fill(
        gpu, finish_kernel, out, terms, bias, float(activation.limit),
        KIND=activation.kind, GATED=activation.gated, TERMS=count,
    )  # fmt: skip
