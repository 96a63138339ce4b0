"""Transforms activations as a weight asks, and stores them as its tiles take them."""

from typing import Any

from tailrace.kernels.cpu.formats import CODE_BYTES, CODES, DEPTH, store_codes, store_slot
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


@primitive
def butterflies(builder: Any, value: Vector) -> Vector:
    """An unscaled Hadamard transform of the lanes."""
    for distance in (1, 2, 4, 8):
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        value = fma(builder, value, signs, swap_lanes(builder, value, distance))
    return value


@inlined
def four_vectors(source: Floats, left: int) -> Any:
    return (
        load_some(source, left),
        load_some(source + LANES, left - LANES),
        load_some(source + 2 * LANES, left - 2 * LANES),
        load_some(source + 3 * LANES, left - 3 * LANES),
    )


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
def store_rounded(slot: Address, vectors: Any, group: int, zero: int) -> None:
    """Rounds a slot's values to 8 bits, and appends the trailer that `Format.slot_bytes` describes."""
    peaks, sums = splat(1e-30), splat(0.0)
    for vector in vectors:
        peaks = maximum(absolute(vector), peaks)
    peak, trailer = largest(peaks), slot + len(vectors) * LANES * CODE_BYTES
    inverse, scale = 127.0 / splat(peak), peak * (1 / 127)
    floats_at(trailer)[0] = scale
    for index, vector in enumerate(vectors):
        codes = nearest(vector * inverse)
        store_codes(slot + index * LANES * CODE_BYTES, codes)
        sums += codes
        if group == LANES or index == len(vectors) - 1:
            ints_at(trailer)[1] = -zero * int(total(sums))
            floats_at(trailer)[2] = -scale * total(sums)
            trailer, sums = trailer + 8, splat(0.0)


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
        for start in range(0, columns, depth):
            here, left = source + start, filled - start
            if operand != CODES:
                store_slot(operand, slot, load_some(here, left), load_some(here + LANES, left - LANES))
            elif depth == DEPTH:
                store_rounded(
                    slot, (load_some(here, left), load_some(here + LANES, left - LANES)), group, zero
                )
            else:
                store_rounded(slot, four_vectors(here, left), depth, zero)
            slot += slots_stride
