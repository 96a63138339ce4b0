"""Attention over whole texts, with no cache.

A task lays one KV head's keys and values out as pages in its scratch space, where they stay in the
processor's cache, and each row takes in all that it sees as one block. A long text is cut into pieces at
fixed positions, so that several threads can share it and its results depend on no other text.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from tailrace.kernels.cpu.cache import shape_head
from tailrace.kernels.cpu.formats import BFLOAT16, DEPTH, PANEL, store_slot
from tailrace.kernels.cpu.functions import LOG2_E
from tailrace.kernels.cpu.native import I32, I64, Address, Floats, Ints, Native, floats_at, ints_at, primitive
from tailrace.kernels.cpu.softmax import (
    PEAK,
    SUMS,
    cap_and_bias,
    finish_softmax,
    mask,
    start_softmax,
    weigh,
)
from tailrace.kernels.cpu.tile import TILE_ROWS, prefetch, run_tile
from tailrace.kernels.cpu.vector import LANES, SHORTS, load, store
from tailrace.kernels.interface import PAGE_SIZE

PIECE = 256  # rows


def scratch_bytes(longest: int, padded: int) -> int:
    keys = longest + PAGE_SIZE
    return 4 * (
        keys * 2 * (padded + TILE_ROWS) + TILE_ROWS * (2 * padded + SUMS + LANES) + padded * (PAGE_SIZE + 1)
    )


def interleave(builder: Any, one: Any, other: Any) -> list[Any]:
    """The lanes of both in turn, as two vectors."""
    count = one.type.count
    order = [lane // 2 + lane % 2 * count for lane in range(2 * count)]
    halves = order[:count], order[count:]
    return [builder.shuffle_vector(one, other, ir.VectorType(I32, count)(half)) for half in halves]


@primitive
def transpose(builder: Any, source: Floats, stride: int, target: Floats) -> None:
    """Turns LANES rows of LANES words into columns of a panel."""
    rows = [load(builder, builder.gep(source, [builder.mul(stride, I64(row))])) for row in range(LANES)]
    for _ in range(4):
        pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
        rows = [half for pair in pairs for half in interleave(builder, *pair)]
    for index, row in enumerate(rows):
        store(builder, builder.gep(target, [I64(index * PANEL)]), row)


@primitive
def pair_up(builder: Any, slots: Address) -> None:
    """Turns two slots of bfloat16 into a panel's step."""
    first = builder.inttoptr(slots, ir.VectorType(SHORTS.element, PANEL).as_pointer())
    places = first, builder.gep(first, [I64(1)])
    halves = interleave(builder, *(builder.load(place, align=2) for place in places))
    for half, place in zip(halves, places, strict=True):
        builder.store(half, place, align=2)


@Native
def attend(
    first: int,
    end: int,
    kv_head: int,
    scratch: Address,
    tile: Address,
    tile_rows: int,
    operand: int,
    slot_bytes: int,
    queries: Floats,
    keys: Floats,
    values: Floats,
    queries_stride: int,  # of all three
    group: int,  # query heads per KV head
    size: int,
    padded: int,
    query_norm: Floats,
    key_norm: Floats,
    value_norm: Floats,
    eps: Floats,  # of the norms of queries, keys and values
    rotary: Floats,
    half: int,
    scale: float,
    cap: float,
    window: int,
    causal: int,
    sinks: Floats,
    biases: Floats,
    reach: int,
    positions: Ints,
    rotary_rows: Ints,
    sequences: Ints,
    starts: Ints,
    out: Floats,
    out_stride: int,
) -> None:
    segments, state_size, segment_bytes = padded // DEPTH, SUMS + padded, PANEL * slot_bytes
    panel_bytes, slots_stride, none = segments * segment_bytes, TILE_ROWS * slot_bytes, ints_at(0)
    ahead = 0 if causal else window - 1
    exponent = np.float32((cap if cap else scale) * LOG2_E)  # scores become powers of two
    shaped, states = floats_at(scratch), floats_at(scratch + 4 * padded)
    slots = scratch + 4 * (padded + TILE_ROWS * state_size)  # the queries: [segments, TILE_ROWS]
    staged = slots + segments * slots_stride  # a page of keys: [segments, PAGE_SIZE] slots
    pages = staged + panel_bytes  # [pages, keys and values] panels

    def put_heads(x: Floats, rows: range, norm: int, turned: int, target: Address, step: int) -> None:
        """Makes slots of one head of these rows, `step` bytes from segment to segment."""
        weight = (query_norm, key_norm, value_norm)[norm]
        shapes = size < padded or turned > 0 or bool(weight)
        for row in rows:
            head, slot = x + row * queries_stride, target
            if shapes:
                turn = rotary + rotary_rows[row] * 2 * turned
                shape_head(head, shaped, size, padded, weight, eps[norm], turn, turned)
                head = shaped
            store_slot(operand, slot, load(head), load(head + LANES))
            for _ in range(1, segments):
                head, slot = head + DEPTH, slot + step
                store_slot(operand, slot, load(head), load(head + LANES))
            target += slot_bytes

    def fill_page(page: Address, row: int, count: int) -> None:
        put_heads(keys + kv_head * size, range(row, row + count), 1, half, staged, segment_bytes)
        put_heads(values + kv_head * size, range(row, row + count), 2, 0, page + panel_bytes, segment_bytes)
        words = slot_bytes // 4
        for start in range(0, panel_bytes, segment_bytes):
            source, target = floats_at(staged + start), floats_at(page + start)
            panel = page + panel_bytes + start  # of values
            for word in range(0, words, LANES):
                for index in range(0, PAGE_SIZE, LANES):
                    transpose(source + index * words + word, words, target + word * PANEL + index)
            for i in range(count * words, PAGE_SIZE * words, LANES):  # zero times NaN is NaN
                store(floats_at(panel) + i, 0.0)
            for index in range(0, count if operand == BFLOAT16 else 0, 2):
                pair_up(panel + index * slot_bytes)

    def fetch_ahead(row: int, count: int, head: int) -> None:
        """A head's parts of successive rows lie too far apart for the processor to foresee."""
        for i in range(0, size, LANES):
            for each in range(row, row + count):
                prefetch(out + (each * out_stride + head * size + i))
                prefetch(queries + (each * queries_stride + head * size + i))
                prefetch(keys + (each * queries_stride + kv_head * size + i))
                prefetch(values + (each * queries_stride + kv_head * size + i))

    def attend_tile(row: int, count: int, head: int, length: int, base: int, free: Address) -> None:
        """The pages start at position `base`, and end at `free`."""
        position = positions[row]
        start = max(position - window + 1, 0) // PAGE_SIZE * PAGE_SIZE
        used = (min(position + count + ahead, length) - start + PAGE_SIZE - 1) // PAGE_SIZE
        seen, page = used * PAGE_SIZE, pages + (start - base) // PAGE_SIZE * 2 * panel_bytes
        stride = seen + LANES  # which keeps the rows out of each other's cache sets
        scores, weights = floats_at(free), free + 4 * TILE_ROWS * stride
        put_heads(queries + head * size, range(row, row + count), 0, half, slots, slots_stride)
        for index in range(used):
            now = (page + index * 2 * panel_bytes, segment_bytes, none)
            run_tile(
                tile, count, segments, slots, slots_stride, now, now, 0, scores + index * PANEL, stride, 0
            )
        for index in range(count if cap or bool(biases) else 0):
            cap_and_bias(
                scores + index * stride, seen, scale, cap, biases, reach, head, start - position - index
            )
        for index in range(count):
            line, state, own = scores + index * stride, states + index * state_size, position + index
            mask(line, seen, own - window + 1 - start, min(own + ahead + 1, length) - start)
            start_softmax(state, SUMS, sinks, head)
            if not sinks:  # any visible score will do as a peak, unless another is far above it
                store(state + PEAK, line[own - start] * exponent)
        for index in range(count):
            line, state = scores + index * stride, states + index * state_size
            weigh(line, seen, exponent, state, SUMS, operand, weights + index * slot_bytes, slots_stride)
        fetch_ahead(row + min(length, 2 * PAGE_SIZE), count, head)
        for segment in range(segments):
            now, sums = (page + panel_bytes + segment * segment_bytes, 2 * panel_bytes, none), states + SUMS
            run_tile(
                tile, count, used, weights, slots_stride, now, now, 0, sums + segment * PANEL, state_size, 0
            )
        for index in range(count):
            finish_softmax(states + index * state_size, out + (row + index) * out_stride + head * size, size)

    for piece in range(first, end):
        if sequences[piece] < 0 or positions[piece] % PIECE:
            continue
        text, position = starts[sequences[piece]], positions[piece]
        length = starts[sequences[piece] + 1] - text
        rows = min(length - position, PIECE)
        base, page = max(position - window + 1, 0) // PAGE_SIZE * PAGE_SIZE, pages
        for start in range(base, min(position + rows + ahead, length), PAGE_SIZE):
            fill_page(page, text + start, min(length - start, PAGE_SIZE))
            page += 2 * panel_bytes
        tiles = (rows + tile_rows - 1) // tile_rows
        for head in range(kv_head * group, (kv_head + 1) * group):
            row = piece
            for part in range(tiles):
                count = (piece + rows - row) // (tiles - part)
                attend_tile(row, count, head, length, base, page)
                row += count
