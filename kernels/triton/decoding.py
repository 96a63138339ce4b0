"""Turns a step of a packed weight into floats, in registers."""

from typing import Any

import triton
import triton.language as tl

from tailrace.kernels.triton import weights as layout
from tailrace.kernels.triton.gpu import Gpu
from tailrace.kernels.triton.weights import DevicePart, parameter_for, stored_span, thread_share

STEP = tl.constexpr(layout.STEP)
FIELDS = "scales", "scale_multipliers", "offsets", "offset_multipliers", "zeros"


def arguments_for(gpu: Gpu, part: DevicePart) -> dict[str, Any]:
    """What a kernel needs for `load_weights`. Floats have no BITS."""
    given = {name: part.tensors.get(name) for name in ("weights", "high_bits", *FIELDS, "output_scales")}
    if part.scheme is None:
        return given | {"BITS": 0, "CODING": None, "SPANS": None}
    dtype, bits, zero, table, fields = part.scheme
    spans = {parameter_for(field): stored_span(field) for field in fields}
    halves = (
        [int.from_bytes(bytes(level + 128 for level in table[i : i + 8]), "little") for i in (0, 8)]
        if table
        else [0, 0]
    )
    coding = thread_share(gpu, bits), dtype.is_floating_point, 128 if table else zero, *halves
    group = min([layout.STEP, *spans.values()])
    return given | {
        "BITS": bits,
        "CODING": coding,
        "SPANS": (group, *(spans.get(name, 0) for name in FIELDS)),
    }


@triton.jit
def halve(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return tl.join(codes & (1 << BITS) - 1, codes >> BITS).reshape(codes.shape[0], 2 * codes.shape[1])


@triton.jit
def load_plane(plane: tl.tensor, line: tl.tensor, live: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    codes = tl.load(plane + line * (STEP * BITS // 8) + tl.arange(0, STEP * BITS // 8), live, 0)
    for level in tl.static_range(3):
        if 4 >> level >= BITS:
            codes = halve(codes, 4 >> level)
    return codes


@triton.jit
def load_field(
    field: tl.tensor, expert: tl.tensor, step: tl.tensor, output: tl.tensor, live: tl.tensor,
    SPAN: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, groups of the step, 1]."""
    REACH: tl.constexpr = SPAN if SPAN > STEP else STEP
    line = (expert * ((INPUTS + REACH - 1) // REACH) + step // (REACH // STEP)) * OUTPUTS + output
    place = tl.arange(0, STEP // GROUP) // (SPAN // GROUP)
    return tl.load(field + line * (REACH // SPAN) + place, live, 0)[:, :, None]


@triton.jit
def levels_of(codes: tl.tensor, dtype: tl.constexpr, BITS: tl.constexpr, CODING: tl.constexpr) -> tl.tensor:
    """Placing a code's bits in a float is faster than converting it."""
    FLOAT8: tl.constexpr = CODING[1]
    ZERO: tl.constexpr = CODING[2]
    TABLE: tl.constexpr = CODING[3] != 0 or CODING[4] != 0
    if TABLE:
        half = tl.where(codes < 8, tl.full((), CODING[3], tl.uint64), tl.full((), CODING[4], tl.uint64))
        codes = (half >> ((codes & 7) * 8).to(tl.uint64)).to(tl.uint8)
    bits = codes.to(tl.uint16)
    if FLOAT8:  # E4M3 is float16 with fewer bits, and an exponent that is 8 lower
        levels = (((bits & 127) << 7 | (bits & 128) << 8).to(tl.float16, bitcast=True) * 256.0).to(dtype)
    elif codes.dtype == tl.int8:
        levels = codes.to(dtype)
    elif dtype == tl.float16:
        levels = (bits | 0x6400).to(tl.float16, bitcast=True) - (1024.0 + ZERO)
    elif dtype == tl.bfloat16 and BITS < 8 and not TABLE:
        levels = (bits | 0x4300).to(tl.bfloat16, bitcast=True) - (128.0 + ZERO)
    else:
        levels = ((codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)).to(
            dtype
        )
    return levels


@triton.jit
def load_weights(
    weights: tl.tensor, high_bits: tl.tensor, scales: tl.tensor, scale_multipliers: tl.tensor,
    offsets: tl.tensor, offset_multipliers: tl.tensor, zeros: tl.tensor,
    expert: tl.tensor, step: tl.tensor, output: tl.tensor, live: tl.tensor, dtype: tl.constexpr,
    BITS: tl.constexpr, CODING: tl.constexpr, SPANS: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, STEP], rounded once to `dtype`, without the scale for each output."""
    HEIGHT: tl.constexpr = output.shape[0]
    SHARE: tl.constexpr = CODING[0]
    GROUP: tl.constexpr = SPANS[0]
    LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    line = (expert * ((INPUTS + STEP - 1) // STEP) + step) * OUTPUTS + output
    codes = load_plane(weights, line, live, LOW)
    if high_bits is not None:
        codes |= load_plane(high_bits, line, live, BITS - LOW) << LOW
    # This undoes the order of threads, which the compiler does by renaming registers.
    codes = codes.reshape(HEIGHT, 4, STEP // (4 * SHARE), SHARE).permute(0, 2, 1, 3)
    codes = codes.reshape(HEIGHT, STEP // GROUP, GROUP)
    if scales is None:
        values = levels_of(codes, dtype, BITS, CODING)
    else:
        scale = load_field(scales, expert, step, output, live, SPANS[1], GROUP, INPUTS, OUTPUTS)
        if scale.dtype != dtype or scale_multipliers is not None or offsets is not None:
            scale = scale.to(tl.float32)
        if scale_multipliers is not None:
            scale *= load_field(
                scale_multipliers, expert, step, output, live, SPANS[2], GROUP, INPUTS, OUTPUTS
            )
        values = levels_of(codes, scale.dtype, BITS, CODING)
        if zeros is not None:
            values -= load_field(zeros, expert, step, output, live, SPANS[5], GROUP, INPUTS, OUTPUTS).to(
                scale.dtype
            )
        values *= scale
        if offsets is not None:
            offset = load_field(offsets, expert, step, output, live, SPANS[3], GROUP, INPUTS, OUTPUTS).to(
                tl.float32
            )
            if offset_multipliers is not None:
                offset *= load_field(
                    offset_multipliers, expert, step, output, live, SPANS[4], GROUP, INPUTS, OUTPUTS
                )
            values -= offset
    return values.to(dtype).reshape(HEIGHT, STEP)
