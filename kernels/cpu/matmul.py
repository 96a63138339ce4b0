"""Matrix products: activations are put into the weight's operand format, then tiles run over panels."""

from typing import Any

from tailrace.kernels.cpu.formats import CODE_BYTES, CODES, DEPTH, PANEL, store_codes, store_slot
from tailrace.kernels.cpu.functions import IDENTITY, activate
from tailrace.kernels.cpu.native import Address, Floats, Ints, Native, floats_at, inlined, ints_at, primitive
from tailrace.kernels.cpu.tile import LINE, TILE_ROWS, WIDEN, WIDEN_ROWS, prefetch, run_tile
from tailrace.kernels.cpu.vector import (
    FLOATS,
    LANES,
    Vector,
    absolute,
    fma,
    largest,
    load,
    load_some,
    maximum,
    splat,
    store_some,
    swap_lanes,
    total,
)
from tailrace.kernels.interface.packed import ROTATION

PREFETCH_DISTANCE = 4096  # bytes, when a single tile streams the panel from memory
SUMS_BYTES = 4 * TILE_ROWS * PANEL


@primitive
def butterflies(builder: Any, value: Vector) -> Vector:
    """An unscaled Hadamard transform of the lanes."""
    for distance in (1, 2, 4, 8):
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        value = fma(builder, value, signs, swap_lanes(builder, value, distance))
    return value


@inlined
def nearest(value: Vector) -> Vector:
    return (value + 1.5 * 2**23) - 1.5 * 2**23


@inlined
def store_group(target: Address, vectors: Any, zero: int) -> None:
    """Quantizes one segment of rotated values, and appends its scale and the offset that cancels `zero`."""
    peaks, sums = splat(1e-30), splat(0.0)
    for vector in vectors:
        peaks = maximum(absolute(vector), peaks)
    peak = largest(peaks)
    inverse = 127.0 / splat(peak)
    for vector in vectors:
        codes = nearest(vector * inverse)
        store_codes(target, codes)
        sums += codes
        target += LANES * CODE_BYTES
    floats_at(target)[0] = peak * (1 / (127 * ROTATION**0.5))
    ints_at(target)[1] = -zero * int(total(sums))


@Native
def prepare(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    x: Floats,
    x_stride: int,
    width: int,
    sources: Ints,  # which row of x each row takes, if not its own
    slots: Address,
    slots_stride: int,
    slot_bytes: int,
    operand: int,
    depth: int,
    zero: int,
) -> None:
    for row in range(first, end):
        source, target = x + (sources[row] if sources else row) * x_stride, slots + row * slot_bytes
        if operand != CODES:
            for start in range(0, width, DEPTH):
                here, left = source + start, width - start
                store_slot(operand, target, load_some(here, left), load_some(here + LANES, left - LANES))
                target += slots_stride
            continue
        for start in range(0, width, ROTATION):
            here, left = source + start, width - start
            a = butterflies(load_some(here, left))
            b = butterflies(load_some(here + LANES, left - LANES))
            c = butterflies(load_some(here + 2 * LANES, left - 2 * LANES))
            d = butterflies(load_some(here + 3 * LANES, left - 3 * LANES))
            a, b, c, d = a + b, a - b, c + d, c - d
            a, b, c, d = a + c, b + d, a - c, b - d
            if depth == ROTATION:
                store_group(target, (a, b, c, d), zero)
            else:
                store_group(target, (a, b), zero)
                target += slots_stride
                store_group(target, (c, d), zero)
            target += slots_stride


@Native
def multiply(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    tile: Address,
    tile_rows: int,
    wide_tile: Address,  # if not null, the scratch space has room for a widened panel after the sums
    slots: Address,
    slots_stride: int,
    slot_bytes: int,
    weights: Address,
    panels: int,
    segments: int,
    segment_bytes: int,
    finish: Floats,  # per panel: PANEL scales, then PANEL biases
    activation: int,
    gated: int,  # the panel's first half gates its second
    limit: float,
    out: Floats,
    width: int,
    groups: Ints,  # if not null, row i of the grid stands for groups[i] = (expert, first row, end row)
) -> None:
    index = column
    if groups:
        group = groups + 3 * first
        index, first, end = group[0] * panels + column, group[1], group[2]
    panel_bytes = segments * segment_bytes
    panel, sums, none = weights + index * panel_bytes, floats_at(scratch), ints_at(0)
    finish = finish + index * 2 * PANEL
    for offset in range(0, 2 * PANEL, LANES):  # or else the stream of weights would stop for them
        prefetch(finish + offset)
    start = column * (LANES if gated else PANEL)

    own, step = (panel, segment_bytes, none), LINE
    if wide_tile and end - first >= WIDEN_ROWS:
        wide = scratch + SUMS_BYTES
        run_tile(tile, WIDEN, segments, 0, 0, own, own, 0, floats_at(wide), 0, 0)
        tile, tile_rows, own, step = wide_tile, TILE_ROWS, (wide, 2 * segment_bytes, none), LINE // 2

    # One tile is bound by memory and reads just ahead of itself. Several fetch a part each of the next panel.
    tiles = -((first - end) // tile_rows)
    ahead = panel + (PREFETCH_DISTANCE if tiles == 1 else panel_bytes)
    step, stride = -(-step // max(tiles, 1)), -(-segment_bytes // max(tiles, 1))
    for part in range(tiles):
        rows = (end - first) // (tiles - part)
        x = slots + first * slot_bytes
        run_tile(tile, rows, segments, x, slots_stride, own, (ahead, stride, none), step, sums, PANEL, 0)
        for row in range(rows):
            left = fma(load(sums + row * PANEL), load(finish), load(finish + PANEL))
            right = fma(load(sums + row * PANEL + LANES), load(finish + LANES), load(finish + PANEL + LANES))
            target = out + (first + row) * width + start
            if gated:
                store_some(target, activate(left, right, activation, limit), width - start)
                continue
            if activation != IDENTITY:
                left = activate(left, splat(1.0), activation, limit)
                right = activate(right, splat(1.0), activation, limit)
            store_some(target, left, width - start)
            store_some(target + LANES, right, width - start - LANES)
        first += rows
        ahead += segments * stride
