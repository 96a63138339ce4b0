"""Transforms activations as a weight asks, and stores them as its tiles take them."""

from typing import Any

import numpy as np

from tailrace.kernels.cpu.formats import BLOCK_SLOTS, CODE_BYTES, CODES, DEPTH, store_codes, store_slot
from tailrace.kernels.cpu.native import Address, Floats, Ints, Native, floats_at, inlined, ints_at, primitive
from tailrace.kernels.cpu.vector import (
    FLOATS,
    LANES,
    Vector,
    absolute,
    fma,
    largest,
    load_some,
    maximum,
    splat,
    store,
    swap_lanes,
    total,
)
from tailrace.kernels.interface.packed import ROTATION

BLOCK = BLOCK_SLOTS * DEPTH
MANTISSA_BITS, EXPONENT_BIAS = 23, 127  # of float32
MANTISSA = (1 << MANTISSA_BITS) - 1


@primitive
def butterflies(builder: Any, value: Vector) -> Vector:
    """An unscaled Hadamard transform of the lanes."""
    for distance in (1, 2, 4, 8):
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        value = fma(builder, value, signs, swap_lanes(builder, value, distance))
    return value


@inlined
def two_vectors(source: Floats, left: int) -> Any:
    return load_some(source, left), load_some(source + LANES, left - LANES)


@inlined
def four_vectors(source: Floats, left: int) -> Any:
    return two_vectors(source, left) + two_vectors(source + 2 * LANES, left - 2 * LANES)


@inlined
def rotate(source: Floats, width: int, target: Floats) -> None:
    for start in range(0, width, ROTATION):
        a, b, c, d = four_vectors(source + start, width - start)
        a, b, c, d = butterflies(a), butterflies(b), butterflies(c), butterflies(d)
        a, b, c, d = a + b, a - b, c + d, c - d
        for index, vector in enumerate((a + c, b + d, a - c, b - d)):
            store(target + start + index * LANES, vector * ROTATION**-0.5)


@inlined
def nearest(value: Vector) -> Vector:
    return (value + 1.5 * 2**23) - 1.5 * 2**23


@inlined
def scale_for(vectors: Any) -> np.float32:
    """The least that brings these values within 8 bits."""
    peaks = splat(1e-30)
    for vector in vectors:
        peaks = maximum(absolute(vector), peaks)
    return np.float32(largest(peaks) * (1 / 127))


@inlined
def store_rounded(
    slot: Address, vectors: Any, scale: float, summed_scale: float, group: int, zero: int
) -> Floats:
    """Stores values / scale in 8 bits, then their sums. Returns the place that is left for their scale."""
    inverse, sums = 1.0 / splat(scale), splat(0.0)
    trailer = cursor = slot + len(vectors) * LANES * CODE_BYTES
    for index, vector in enumerate(vectors):
        codes = nearest(vector * inverse)
        store_codes(slot + index * LANES * CODE_BYTES, codes)
        sums += codes
        if group == LANES or index == len(vectors) - 1:
            ints_at(cursor)[1] = -zero * int(total(sums))
            floats_at(cursor)[2] = -summed_scale * total(sums)
            cursor, sums = cursor + 8, splat(0.0)
    return floats_at(trailer)


@inlined
def store_scaled(slot: Address, vectors: Any, group: int, zero: int) -> None:
    scale = scale_for(vectors)
    store_rounded(slot, vectors, scale, scale, group, zero)[0] = scale


@inlined
def compose(exponent: int, mantissa: int) -> np.float32:
    return np.int32(exponent + EXPONENT_BIAS << MANTISSA_BITS | mantissa).view(np.float32)


@inlined
def store_under_mantissa(slot: Address, vectors: Any, mantissa: int, group: int, zero: int) -> None:
    least = np.float32(scale_for(vectors)).view(np.int32)
    exponent = (least - mantissa + MANTISSA >> MANTISSA_BITS) - EXPONENT_BIAS
    store_rounded(slot, vectors, compose(exponent, mantissa), compose(exponent, 0), group, zero)[0] = exponent


@inlined
def store_blocks(
    source: Floats,
    filled: int,
    columns: int,
    slot: Address,
    stride: int,
    slot_bytes: int,
    group: int,
    zero: int,
) -> None:
    """A block takes the mantissa that suits its largest value, whose slot has most of the error."""
    for block in range(0, columns, BLOCK):
        here, left, mantissa = source + block, filled - block, 0
        if block + BLOCK <= columns:
            vectors = four_vectors(here, left) + four_vectors(here + 4 * LANES, left - 4 * LANES)
            mantissa = int(np.float32(scale_for(vectors)).view(np.int32)) & MANTISSA
        if block:
            floats_at(slot - stride + slot_bytes)[-1] /= compose(0, mantissa)
        for start in range(0, min(BLOCK, columns - block), DEPTH):
            store_under_mantissa(slot, two_vectors(here + start, left - start), mantissa, group, zero)
            floats_at(slot + slot_bytes)[-1] = compose(0, mantissa)
            slot += stride


@Native
def prepare(
    first: int,
    end: int,
    column: int,
    scratch: Address,  # room for a transformed row
    x: Floats,
    x_stride: int,
    width: int,
    columns: int,  # the weight's, with its padding
    sources: Ints,  # which row of x each row takes, if not its own
    groups: Ints,  # if not null, (expert, first row, end row), in order of rows
    order: Ints,  # [experts, width], as are the scales
    scales: Floats,
    rotated: int,
    slots: Address,
    slots_stride: int,
    slot_bytes: int,
    operand: int,
    depth: int,
    group: int,
    zero: int,
    shares_mantissas: int,
) -> None:
    transformed = floats_at(scratch)
    for row in range(first, end):
        source, filled = x + (sources[row] if sources else row) * x_stride, width
        while bool(groups) and row >= groups[2]:
            groups = groups + 3
        own = groups[0] * width if groups else 0
        if order:
            for i in range(width):
                transformed[i] = source[order[own + i]]
            source = transformed
        if scales:
            for i in range(0, width, LANES):
                store(
                    transformed + i, load_some(source + i, width - i) * load_some(scales + own + i, width - i)
                )
            source = transformed
        if rotated:
            rotate(source, width, transformed)
            source, filled = transformed, width + -width % ROTATION

        slot = slots + row * slot_bytes
        if shares_mantissas:
            store_blocks(source, filled, columns, slot, slots_stride, slot_bytes, group, zero)
            continue
        for start in range(0, columns, depth):
            here, left = source + start, filled - start
            if operand != CODES:
                store_slot(operand, slot, load_some(here, left), load_some(here + LANES, left - LANES))
            elif depth == DEPTH:
                store_scaled(slot, two_vectors(here, left), group, zero)
            else:
                store_scaled(slot, four_vectors(here, left), depth, zero)
            slot += slots_stride
