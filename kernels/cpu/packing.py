"""Lays weights out in panels, once, at load."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.cpu.formats import CODES, FLOAT_FORMATS, MXFP4, PANEL, QUANTIZED_FORMATS, Format
from tailrace.kernels.cpu.memory import Arena
from tailrace.kernels.interface import Activation, Linear, Matrix, Mxfp4, Quantization
from tailrace.kernels.interface.packed import ROTATION
from tailrace.kernels.interface.quantize import quantize, widened

SLICE_VALUES = 1 << 19  # so that temporaries stay in the processor's cache
STEP_TYPES = {2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class PackedLinear(Linear):
    format: Format
    weights: Tensor  # uint8 [count, panels, segments, segment bytes]
    finish: Tensor  # [count, panels, 2, PANEL]: each output's scale, then its bias


def pad(x: Tensor, rows: int, columns: int) -> Tensor:
    """Up to the next multiples."""
    extra = (0, -x.shape[1] % columns, 0, -x.shape[0] % rows)
    return functional.pad(x, extra) if any(extra) else x


def panel_rows(x: Tensor, first: int, end: int, gated: bool) -> Tensor:
    """The rows of these panels. A gated panel holds gates in one half, and what they gate in the other."""
    if not gated:
        return pad(x[first * PANEL : end * PANEL], PANEL, 1)
    half = PANEL // 2
    sides = [pad(side[first * half : end * half], half, 1).unflatten(0, (-1, half)) for side in x.chunk(2)]
    return torch.stack(sides, dim=1).flatten(0, 2)


def encode(weight: Tensor | Mxfp4, form: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Each row's bytes, and its scales."""
    if isinstance(weight, Mxfp4):
        return weight.codes, (weight.exponents.to(torch.int16) << 7).view(torch.bfloat16)
    if form.operand != CODES:
        return pad(weight.to(dtype), 1, form.depth).contiguous(), None
    packed = quantize(weight, "int8" if form.bits == 8 else "int4")
    codes, scales = packed.codes.view(torch.uint8).add_(form.zero - packed.zero), packed.scales.floats
    if form.bits == 4:  # the low nibbles of a word are its first four inputs
        low, high = codes.unflatten(1, (-1, 2, 4)).unbind(2)
        codes = (low | high << 4).flatten(1)
    return codes, scales


def fill(linear: PackedLinear, index: int, matrix: Matrix, dtype: torch.dtype) -> None:
    form, gated, (weight, bias) = linear.format, linear.activation.gated, matrix[:2]
    panels, segments = linear.weights.shape[1:3]
    step_type, steps = STEP_TYPES[form.step * form.bits // 8], form.depth // form.step
    code_bytes = PANEL * form.depth * form.bits // 8
    linear.finish[index, :, 0] = 1
    if bias is not None:
        linear.finish[index, :, 1] = panel_rows(bias[:, None], 0, panels, gated).view(panels, PANEL)
    at_once = max(SLICE_VALUES // (PANEL * linear.inputs), 1)
    for first in range(0, panels, at_once):
        end = first + at_once
        if isinstance(weight, Mxfp4):
            codes, scales = encode(
                Mxfp4(*(panel_rows(part, first, end, gated) for part in weight)), form, dtype
            )
        else:
            codes, scales = encode(panel_rows(weight, first, end, gated), form, dtype)
        target = linear.weights[index, first:end]
        words = codes.contiguous().view(step_type).view(-1, PANEL, segments, steps)
        target[..., :code_bytes].view(step_type).unflatten(2, (steps, PANEL)).copy_(words.permute(0, 2, 3, 1))
        if scales is not None and form.has_scales:
            target[..., code_bytes:].view(torch.bfloat16).copy_(scales.view(-1, PANEL, segments).mT)
        elif scales is not None:
            linear.finish[index, first:end, 0] = scales.view(-1, PANEL)


def allocate(
    weight: Tensor | Mxfp4, form: Format, activation: Activation, count: int, arena: Arena
) -> PackedLinear:
    if isinstance(weight, Mxfp4):
        form, rows, inputs = MXFP4, len(weight.codes), 2 * weight.codes.shape[1]
    else:
        rows, inputs = weight.shape
    multiple = ROTATION if form.operand == CODES else form.depth
    panels, segments = -(-rows // PANEL), (inputs + -inputs % multiple) // form.depth
    weights = arena.zeros(count, panels, segments, form.segment_bytes)
    weights.fill_(0)  # threads fault in separate huge pages here; within a slice all would wait for one
    outputs = rows // 2 if activation.gated else rows
    return PackedLinear(inputs, outputs, activation, form, weights, torch.zeros(count, panels, 2, PANEL))


def pack(
    matrices: Iterable[Matrix],
    activation: Activation,
    quantization: Quantization | None,
    count: int,
    dtype: torch.dtype,
    arena: Arena,
) -> PackedLinear:
    form = QUANTIZED_FORMATS[quantization] if quantization else FLOAT_FORMATS[dtype]
    for index, given in enumerate(matrices):
        matrix = Matrix(*widened(given))
        if index == 0:
            linear = allocate(matrix.weight, form, activation, count, arena)
        fill(linear, index, matrix, dtype)
    return linear
