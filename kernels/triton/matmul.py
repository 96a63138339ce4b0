"""The one tile matmul, for all that cuBLAS cannot do: int8, int4 and MXFP4 weights, and groups of experts.

Weights are widened in registers and activations are never quantized. The weights are the product's left
operand, because that is the one the matrix units take from registers, and whose height must be 64.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.packed import ROTATION, hadamard
from tailrace.kernels.interface.quantize import INT4_GROUP
from tailrace.kernels.triton.gpu import Gpu, await_inputs, dot
from tailrace.kernels.triton.weights import STEP, DeviceLinear, thread_share

GROUP = tl.constexpr(INT4_GROUP)  # columns per scale, in MXFP4 too
BAND = tl.constexpr(8)  # tiles of rows that run side by side, and so find the same weights in L2


class Routes(NamedTuple):
    """Which rows each expert takes. A pair is a row's choice of an expert: rank * rows + row."""

    counts: Tensor  # [experts]
    members: Tensor  # [experts, rows]: pairs
    pairs: int


@triton.jit
def load_codes(
    weights: tl.tensor, line: tl.tensor, live: tl.tensor, BYTES: tl.constexpr, SHARE: tl.constexpr
) -> tl.tensor:
    """Undoes `in_thread_order`, which the compiler does by renaming registers."""
    codes = tl.load(weights + line * BYTES + tl.arange(0, BYTES), live, 0)
    codes = codes.reshape(line.shape[0], 4, BYTES // (4 * SHARE), SHARE)
    return codes.permute(0, 2, 1, 3).reshape(line.shape[0], BYTES)


@triton.jit
def widen(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The values of 4-bit codes. Placing their bits in a float is faster than converting them."""
    bits = tl.join(codes & 15, codes >> 4).to(tl.uint16).reshape(codes.shape[0], scales.shape[1], GROUP)
    scales = scales[:, :, None]
    if scales.dtype == tl.uint8:
        # E2M1 is float16 with fewer bits and an exponent that is 14 lower.
        values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True) * 16384.0
        values = values.to(tl.float32) * (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype == tl.bfloat16:
        values = ((bits | 0x4300).to(tl.bfloat16, bitcast=True) - 136.0) * scales
    else:
        values = ((bits | 0x6400).to(tl.float16, bitcast=True) - 1032.0) * scales
    return values.reshape(codes.shape[0], 2 * codes.shape[1])


@triton.jit(do_not_specialize=["rows", "x_rows", "row_tiles"])
def matmul_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: int, x_rows: int, rows: int, row_tiles: int,
    weights: tl.tensor, scales: tl.tensor, biases: tl.tensor,
    counts: tl.tensor, members: tl.tensor, factors: tl.tensor,
    FORMAT: tl.constexpr, SHARE: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    BAND_TILES: tl.constexpr = BAND * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    band, place = tl.program_id(0) // BAND_TILES * BAND, tl.program_id(0) % BAND_TILES
    height = tl.minimum(row_tiles - band, BAND)
    tile, split = band + place % height, tl.program_id(1)
    output = place // height * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    wanted = output < OUTPUTS
    if counts is None:
        expert = tl.full((), 0, tl.int64)
        row = tile * ROWS + tl.arange(0, ROWS)[None, :]
        live = row < rows
    else:
        lane = tl.arange(0, LANES)
        tiles = (tl.load(counts + lane, lane < EXPERTS, 0) + ROWS - 1) // ROWS
        earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int32)).to(tl.int64)
        if expert >= EXPERTS:
            return
        member = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)[None, :]
        live = member < tl.load(counts + expert)
        row = tl.load(members + expert * rows + member, live, 0)
    x += (row % x_rows).to(tl.int64) * x_stride

    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    total = tl.full((COLUMNS, ROWS), 0.0, tl.float32)
    for step in range(STEPS * split // SPLITS, STEPS * (split + 1) // SPLITS):
        column = step * DEPTH + tl.arange(0, DEPTH)
        inputs = tl.load(x + column[:, None], live & (column[:, None] < INPUTS), 0.0)
        line = (expert * STEPS + step) * OUTPUTS + output
        if FORMAT == "plain":
            block = tl.load(
                weights + (expert * OUTPUTS + output) * INPUTS + column, wanted & (column < INPUTS), 0.0
            )
        elif FORMAT == "int8":
            block = load_codes(weights, line, wanted, DEPTH, SHARE)
        else:
            groups = tl.load(scales + line * (DEPTH // GROUP) + tl.arange(0, DEPTH // GROUP), wanted, 0)
            block = widen(load_codes(weights, line, wanted, DEPTH // 2, SHARE), groups)
        total = dot(block.to(inputs.dtype), inputs, total)

    if FORMAT == "int8":
        total *= tl.load(scales + expert * OUTPUTS + output, wanted, 0.0)
    if biases is not None:
        total += tl.where(split == 0, tl.load(biases + expert * OUTPUTS + output, wanted, 0.0), 0.0)
    if factors is not None:
        total *= tl.load(factors + row, live, 0.0)
    tl.store(out + (split * rows + row).to(tl.int64) * OUTPUTS + output, total, wanted & live)


@cache
def rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    return hadamard(device).to(dtype)  # its entries are exact in every type


def multiply(
    gpu: Gpu,
    x: Tensor,
    linear: DeviceLinear,
    dtype: torch.dtype,
    routes: Routes | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """Terms that sum to x @ weight.T + bias, as [terms, rows, outputs].

    With `routes` there is one row per pair, times its factor. x has a row per pair, or one for all ranks.
    """
    if linear.format in ("int8", "int4"):
        x = functional.pad(x, (0, -linear.inputs % ROTATION)) if linear.inputs % ROTATION else x
        x = (x.reshape(-1, ROTATION) @ rotation(x.device, x.dtype)).view(x.shape)
    experts, outputs = len(linear.weights), linear.outputs * (1 + linear.activation.gated)
    rows = routes.pairs if routes else len(x)
    if rows <= 16 * experts or x.itemsize == 4:
        height = 16
    else:
        height = 128 if rows > 128 * experts and gpu.shared_bytes > 160_000 else 64
    columns, depth = 128 if height == 128 else 64, 64 if linear.format == "plain" else STEP
    row_tiles, column_tiles, splits = triton.cdiv(rows, height), triton.cdiv(outputs, columns), 1
    if routes:
        row_tiles = min(rows, rows // height + experts)
    elif rows <= 128:  # too few tiles to draw the full bandwidth, unless they also split the inputs
        splits = max(min(4 * gpu.multiprocessors // column_tiles, x.shape[1] // (4 * depth), 8), 1)
    out = x.new_empty(splits, rows, outputs, dtype=torch.float32 if splits > 1 else dtype)
    stage_bytes = (height * x.itemsize + columns * linear.weights.itemsize) * depth
    gpu.launch(
        matmul_kernel, (row_tiles * column_tiles, splits),
        out, x, x.stride(0), len(x), routes.members.shape[1] if routes else rows, row_tiles,
        linear.weights, linear.scales, linear.biases, *(routes[:2] if routes else (None, None)), factors,
        FORMAT=linear.format, SHARE=thread_share(gpu, linear.weights),
        INPUTS=x.shape[1], OUTPUTS=outputs, EXPERTS=experts, SPLITS=splits,
        ROWS=height, COLUMNS=columns, DEPTH=depth, LANES=triton.next_power_of_2(experts),
        num_warps=columns // 16, num_stages=min(gpu.shared_bytes // stage_bytes, 4),
    )  # fmt: skip
    return out
