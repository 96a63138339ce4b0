"""Matrix products, once `prepare` has stored the activations: tiles run over panels."""

from tailrace.kernels.cpu.formats import PANEL
from tailrace.kernels.cpu.functions import IDENTITY, activate
from tailrace.kernels.cpu.native import Address, Floats, Ints, Native, floats_at, inlined, ints_at
from tailrace.kernels.cpu.tile import LINE, TILE_ROWS, WIDEN, prefetch, run_tile
from tailrace.kernels.cpu.vector import LANES, Vector, ceiling_division, fma, load, splat, store_some

PREFETCH_DISTANCE = 4096  # bytes, when a single tile streams the panel from memory
NARROW_PREFETCH_DISTANCE = 6144  # for codes of under 8 bits
SUMS_BYTES = 4 * TILE_ROWS * PANEL


@inlined
def store_activated(
    target: Floats, room: int, left: Vector, right: Vector, activation: int, gated: int, limit: float
) -> None:
    """One row of a panel, of which `room` outputs may be stored."""
    if gated:
        store_some(target, activate(left, right, activation, limit), room)
        return
    if activation != IDENTITY:
        left = activate(left, splat(1.0), activation, limit)
        right = activate(right, splat(1.0), activation, limit)
    store_some(target, left, room)
    store_some(target + LANES, right, room - LANES)


@Native
def multiply(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    tile: Address,
    tile_rows: int,
    wide_tile: Address,  # if not null, the scratch space has room for a widened panel after the sums
    distance: int,  # in bytes, at which a single tile prefetches
    widen_rows: int,
    wide_segments: int,
    wide_segment_bytes: int,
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
    out_stride: int,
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

    # One tile is bound by memory and reads just ahead of itself. Several fetch a part each of the next panel.
    own, step, stride = (panel, segment_bytes, none), LINE, segment_bytes
    ahead = panel + (distance if end - first <= tile_rows else panel_bytes)
    if wide_tile and end - first >= widen_rows:
        wide = scratch + SUMS_BYTES
        run_tile(tile, WIDEN, segments, 0, 0, own, own, 0, floats_at(wide), 0, 0)
        tile, tile_rows, segments, own = wide_tile, TILE_ROWS, wide_segments, (wide, wide_segment_bytes, none)
        stride = ceiling_division(panel_bytes, segments)
        step = ceiling_division(LINE * stride, wide_segment_bytes)

    tiles = ceiling_division(end - first, tile_rows)
    step, stride = ceiling_division(step, max(tiles, 1)), ceiling_division(stride, max(tiles, 1))
    for part in range(tiles):
        rows = (end - first) // (tiles - part)
        x = slots + first * slot_bytes
        run_tile(tile, rows, segments, x, slots_stride, own, (ahead, stride, none), step, sums, PANEL, 0)
        for row in range(rows):
            left = fma(load(sums + row * PANEL), load(finish), load(finish + PANEL))
            right = fma(load(sums + row * PANEL + LANES), load(finish + LANES), load(finish + PANEL + LANES))
            target = out + (first + row) * out_stride + start
            store_activated(target, width - start, left, right, activation, gated, limit)
        first += rows
        ahead += segments * stride


@Native
def embed_packed(
    first: int,
    end: int,
    column: int,
    scratch: Address,  # room for a widened panel
    tile: Address,
    table: Address,
    table_stride: int,
    segments: int,
    segment_bytes: int,
    finish: Floats,
    ids: Ints,
    scale: float,
    out: Floats,
    width: int,
) -> None:
    wide = floats_at(scratch)
    for row in range(first, end):
        panel, lane = divmod(ids[row], PANEL)
        own = (table + panel * table_stride, segment_bytes, ints_at(0))
        run_tile(tile, WIDEN, segments, 0, 0, own, own, 0, wide, 0, 0)
        for i in range(width):
            out[row * width + i] = wide[i * PANEL + lane] * finish[panel * 2 * PANEL + lane] * scale
