"""The operations that read weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import Linear, Transform
from tailrace.kernels.triton.decoding import STEP, arguments_for, load_weights
from tailrace.kernels.triton.gpu import Gpu, await_inputs, unrounded_product
from tailrace.kernels.triton.matmul import multiply
from tailrace.kernels.triton.pointwise import finish, gather
from tailrace.kernels.triton.weights import DeviceLinear

EMBEDDED_ROWS = 16  # per program


@triton.jit(do_not_specialize=["rows", "ids"])
def embed_kernel(
    out: tl.tensor, rows: int, ids: tl.tensor, scale: float,
    weights: tl.tensor, high_bits: tl.tensor, scales: tl.tensor, scale_multipliers: tl.tensor,
    offsets: tl.tensor, offset_multipliers: tl.tensor, zeros: tl.tensor, output_scales: tl.tensor,
    BITS: tl.constexpr, CODING: tl.constexpr, SPANS: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    row, step = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    live, column = row < rows, step * STEP + tl.arange(0, STEP)
    output = tl.load(ids + row, live, 0).to(tl.int64)
    values = load_weights(
        weights, high_bits, scales, scale_multipliers, offsets, offset_multipliers, zeros,
        0, step, output, live, tl.float32, BITS, CODING, SPANS, INPUTS, OUTPUTS,
    )  # fmt: skip
    if output_scales is not None:
        values *= tl.load(output_scales + output, live, 0.0)
    tl.store(out + row * INPUTS + column, values * scale, live & (column < INPUTS))


def embed(gpu: Gpu, table: Linear, ids: Tensor, scale: float) -> Tensor:
    assert isinstance(table, DeviceLinear)
    if table.floats is not None:
        return gather(gpu, table.floats, ids, scale, torch.float32)
    [part], out = table.parts, ids.new_empty(len(ids), table.inputs, dtype=torch.float32)
    assert part.transform == Transform()
    gpu.launch(
        embed_kernel, (triton.cdiv(len(ids), EMBEDDED_ROWS), triton.cdiv(table.inputs, STEP.value)),
        out, len(ids), ids, float(scale), **arguments_for(gpu, part),
        INPUTS=table.inputs, OUTPUTS=part.outputs, ROWS=EMBEDDED_ROWS,
    )  # fmt: skip
    return out


def project(gpu: Gpu, x: Tensor, linear: Linear, float32: bool) -> Tensor:
    assert isinstance(linear, DeviceLinear)
    dtype, bias = torch.float32 if float32 else x.dtype, None
    if linear.floats is None:
        terms = multiply(gpu, x, linear, dtype)
    elif float32:
        terms, bias = unrounded_product(x, linear.floats)[None], linear.parts[0].tensors.get("biases")
    else:
        terms = functional.linear(x, linear.floats, linear.narrow_bias)[None]
    return finish(gpu, terms, bias, linear.activation, dtype)
