"""The one tile matmul, for all that cuBLAS cannot do: packed weights, and groups of experts.

Weights are widened in registers and activations are never quantized. The weights are the product's left
operand, because that is the one the matrix units take from registers, and whose height must be 64.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import Transform
from tailrace.kernels.triton.decoding import arguments_for, load_weights
from tailrace.kernels.triton.gpu import Gpu, await_inputs, dot
from tailrace.kernels.triton.weights import STEP, DeviceLinear

BAND = tl.constexpr(8)  # tiles of rows that run side by side, and so find the same weights in L2


class ExpertRoutes(NamedTuple):
    """Which rows each expert takes. A pair is a row's choice of an expert: rank * rows + row."""

    counts: Tensor  # [experts]
    members: Tensor  # [experts, rows]: pairs
    experts: Tensor  # [pairs]


@triton.jit(do_not_specialize=["rows", "x_rows", "row_tiles"])
def matmul_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: int, x_rows: int, rows: int, row_tiles: int,
    counts: tl.tensor, members: tl.tensor, factors: tl.tensor, biases: tl.tensor,
    weights: tl.tensor, high_bits: tl.tensor, scales: tl.tensor, scale_multipliers: tl.tensor,
    offsets: tl.tensor, offset_multipliers: tl.tensor, zeros: tl.tensor, output_scales: tl.tensor,
    BITS: tl.constexpr, CODING: tl.constexpr, SPANS: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, OUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr,
    HOPPER: tl.constexpr, DEPENDENT: tl.constexpr,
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
        if BITS:
            block = load_weights(
                weights, high_bits, scales, scale_multipliers, offsets, offset_multipliers, zeros,
                expert, step, output, wanted, inputs.dtype, BITS, CODING, SPANS, INPUTS, OUTPUTS,
            )  # fmt: skip
            total = dot(block, inputs, total)
            # Reading the sum makes each step wait for its product. Otherwise Triton 3.6 and 3.7 overwrite the
            # widened weights' registers while Hopper still reads them (triton-lang/triton issue 9433).
            if HOPPER:
                total = tl.where(wanted, total, 0.0)
        else:
            places = weights + (expert * OUTPUTS + output) * INPUTS + column
            total = dot(tl.load(places, wanted & (column < INPUTS), 0.0), inputs, total)

    if output_scales is not None:
        total *= tl.load(output_scales + expert * OUTPUTS + output, wanted, 0.0)
    if biases is not None:
        total += tl.where(split == 0, tl.load(biases + expert * OUTPUTS + output, wanted, 0.0), 0.0)
    if factors is not None:
        total *= tl.load(factors + row, live, 0.0)
    tl.store(out + (split * rows + row).to(tl.int64) * OUT_STRIDE + output, total, wanted & live)


def transformed(x: Tensor, transform: Transform, routes: ExpertRoutes | None) -> Tensor:
    tensors = transform.order, transform.scales
    if routes and any(tensor is not None for tensor in tensors):  # each pair takes its expert's
        order, scales = (None if tensor is None else tensor[routes.experts] for tensor in tensors)
        x, transform = x.repeat(len(routes.experts) // len(x), 1), Transform(order, scales, transform.rotated)
    return transform(x)


def multiply(
    gpu: Gpu,
    x: Tensor,
    linear: DeviceLinear,
    dtype: torch.dtype,
    routes: ExpertRoutes | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """Terms that sum to x @ weight.T + bias, as [terms, rows, outputs].

    With `routes` there is one row per pair, times its factor. x has a row per pair, or one for all ranks.
    """
    experts, outputs = len(linear.parts[0].tensors["weights"]), sum(part.outputs for part in linear.parts)
    rows, splits = len(routes.experts) if routes else len(x), 1
    if rows <= 16 * experts or x.itemsize == 4:
        height = 16
    else:
        height = 128 if rows > 128 * experts and gpu.shared_bytes > 160_000 else 64
    columns, row_tiles = 128 if height == 128 else 64, triton.cdiv(rows, height)
    if routes:
        row_tiles = min(rows, rows // height + experts)
    elif rows <= 128:  # too few tiles to draw the full bandwidth, unless they also split the inputs
        splits = max(
            min(4 * gpu.multiprocessors // triton.cdiv(outputs, columns), x.shape[1] // (4 * STEP), 8), 1
        )
    out = x.new_empty(splits, rows, outputs, dtype=torch.float32 if splits > 1 else dtype)
    for part, own in zip(
        linear.parts, out.split([part.outputs for part in linear.parts], dim=2), strict=True
    ):
        inputs, depth = transformed(x, part.transform, routes), STEP if part.scheme else 64
        stage_bytes = (height * x.itemsize + columns * part.tensors["weights"].itemsize) * depth
        gpu.launch(
            matmul_kernel, (row_tiles * triton.cdiv(part.outputs, columns), splits),
            own, inputs, inputs.stride(0), len(inputs), routes.members.shape[1] if routes else rows,
            row_tiles, *(routes[:2] if routes else (None, None)), factors, part.tensors.get("biases"),
            **arguments_for(gpu, part),
            INPUTS=inputs.shape[1], OUTPUTS=part.outputs, OUT_STRIDE=outputs, EXPERTS=experts, SPLITS=splits,
            ROWS=height, COLUMNS=columns, DEPTH=depth, LANES=triton.next_power_of_2(experts),
            HOPPER=gpu.generation == 9,
            num_warps=columns // 16, num_stages=min(gpu.shared_bytes // stage_bytes, 4),
        )  # fmt: skip
    return out
