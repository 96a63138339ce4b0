"""Paged attention on the matmul's tiles, with the query heads of one KV head as rows.

A page holds, for each KV head, a panel of keys (its outputs are tokens) and then panels of values
(their inputs are tokens). Rows take in their context in blocks at fixed positions, with a running
softmax, so a row's result is the same however rows are grouped. Neighbouring rows whose block lies in
the same pages pass over it together: that covers both a prompt's rows and sequences with a common prefix.
"""

import numpy as np

from tailrace.kernels.cpu.formats import BFLOAT16, DEPTH, FLOAT32, PANEL, panel_index, store_as
from tailrace.kernels.cpu.functions import LOG2_E, exp2, tanh
from tailrace.kernels.cpu.native import Address, Floats, Ints, Native, floats_at, inlined, ints_at, shorts_at
from tailrace.kernels.cpu.rowwise import normalize
from tailrace.kernels.cpu.tile import LINE, TILE_ROWS, run_tile
from tailrace.kernels.cpu.vector import (
    LANES,
    Vector,
    first_lanes,
    fma,
    largest,
    load,
    load_some,
    maximum,
    splat,
    store,
    store_some,
    total,
    where,
)
from tailrace.kernels.interface import PAGE_SIZE

assert PAGE_SIZE == PANEL == DEPTH
BLOCK_PAGES = 8
BLOCK = BLOCK_PAGES * PAGE_SIZE
TASK_ROWS = 96
NO_PEAK = -1e30  # finite, so that subtracting it from a masked score is not NaN


def scratch_bytes(rows: int, padded: int) -> int:
    return 4 * (rows * (2 * padded + 2 * LANES) + 2 * TILE_ROWS * BLOCK)


@inlined
def shape_head(
    x: Floats, out: Floats, size: int, padded: int, norm: Floats, eps: float, turn: Floats, half: int
) -> None:
    """Copies a head, padded with zeros, then norms and rotates it."""
    for i in range(0, padded, LANES):
        store(out + i, load_some(x + i, size - i))
    if norm:
        normalize(x, out, size, norm, floats_at(0), eps, 0)
    for i in range(0, half, LANES):
        count = half - i
        cos, sin = load_some(turn + i, count), load_some(turn + half + i, count)
        left, right = load_some(out + i, count), load_some(out + half + i, count)
        store_some(out + i, left * cos - right * sin, count)
        store_some(out + half + i, right * cos + left * sin, count)


@inlined
def put(storage: int, target: Address, index: int, source: Address, source_index: int) -> None:
    if storage == FLOAT32:
        ints_at(target)[index] = ints_at(source)[source_index]
    else:
        shorts_at(target)[index] = shorts_at(source)[source_index]


@inlined
def put_value(storage: int, values: Address, slot: int, source: Address, padded: int) -> None:
    for start in range(0, padded, PANEL):
        for i in range(PANEL):
            put(storage, values, start * PAGE_SIZE + panel_index(storage, slot, i), source, start + i)


@inlined
def narrow(storage: int, head: Address, padded: int) -> None:
    for i in range(0, padded, LANES):
        store_as(storage, head, i, load(floats_at(head) + i))


@Native
def store_rows(
    first: int,
    end: int,
    kv_head: int,
    scratch: Address,
    keys: Floats,
    values: Floats,
    keys_stride: int,
    size: int,
    padded: int,
    key_norm: Floats,
    key_eps: float,
    value_norm: Floats,
    value_eps: float,
    rotary: Floats,
    half: int,
    cache: Address,
    cache_stride: int,
    panel_bytes: int,
    storage: int,
    positions: Ints,
    rotary_rows: Ints,
    sequences: Ints,
    starts: Ints,
    tables: Ints,
    tables_stride: int,
) -> None:
    head = floats_at(scratch)
    for row in range(first, end):
        sequence, position = sequences[row], positions[row]
        if sequence < 0:
            continue
        page = cache + tables[sequence * tables_stride + position // PAGE_SIZE] * cache_stride
        page += 2 * kv_head * panel_bytes
        slot, offset = position % PAGE_SIZE, row * keys_stride + kv_head * size

        shape_head(
            keys + offset, head, size, padded, key_norm, key_eps, rotary + rotary_rows[row] * 2 * half, half
        )
        narrow(storage, scratch, padded)
        for i in range(padded):
            put(storage, page, panel_index(storage, i, slot), scratch, i)
        shape_head(values + offset, head, size, padded, value_norm, value_eps, rotary, 0)
        narrow(storage, scratch, padded)
        put_value(storage, page + panel_bytes, slot, scratch, padded)

        # Tiles take whole pages and zero times NaN is NaN, so the rest of a new page is cleared.
        if row + 1 == starts[sequence + 1] and row - slot >= starts[sequence]:
            for i in range(0, padded, LANES):
                store(head + i, 0.0)
            for later in range(slot + 1, PAGE_SIZE):
                put_value(storage, page + panel_bytes, later, scratch, padded)


@inlined
def weigh(
    scores: Floats,
    count: int,
    visible_from: int,
    visible_to: int,
    scale: float,
    cap: float,
    state: Floats,
    padded: int,
    weights: Address,
    weights_stride: int,
    operand: int,
) -> None:
    """Turns one row's scores into weights, and rescales its state: sums, then peak, then mass."""
    if cap:
        for i in range(0, count, LANES):
            store(scores + i, tanh(load(scores + i) * (scale / cap)))
        scale = cap
    scale = np.float32(scale * LOG2_E)
    for i in range(0, min(visible_from, count), LANES):
        store(scores + i, where(first_lanes(visible_from - i), -np.inf, load(scores + i)))
    for i in range(max(visible_to, 0) & -LANES, count, LANES):
        store(scores + i, where(first_lanes(visible_to - i), load(scores + i), -np.inf))

    left = right = splat(-np.inf)
    for i in range(0, count, PAGE_SIZE):
        left, right = maximum(left, load(scores + i)), maximum(right, load(scores + i + LANES))
    before = load(state + padded)
    peak = maximum(largest(maximum(left, right)) * scale, before)
    shrink, shift = exp2(before - peak), 0.0 - peak
    for i in range(0, padded, LANES):
        store(state + i, load(state + i) * shrink)
    mass = load(state + padded + LANES) * shrink
    for i in range(0, count, PAGE_SIZE):
        left, right = (
            exp2(fma(load(scores + i), scale, shift)),
            exp2(fma(load(scores + i + LANES), scale, shift)),
        )
        mass += left + right
        store_operand(operand, weights, left, right)
        weights += weights_stride
    store(state + padded, peak)
    store(state + padded + LANES, mass)


@inlined
def store_operand(operand: int, slot: Address, left: Vector, right: Vector) -> None:
    kind = BFLOAT16 if operand == BFLOAT16 else FLOAT32
    store_as(kind, slot, 0, left)
    store_as(kind, slot, LANES, right)


@inlined
def earliest(position: int, window: int) -> int:
    return max(position - window + 1, 0)


@inlined
def same_pages(one: Ints, other: Ints, count: int) -> bool:
    different = False
    for i in range(count):
        different |= one[i] != other[i]
    return not different


@Native
def attend(
    first: int,
    end: int,
    kv_head: int,
    scratch: Address,
    tile: Address,
    operand: int,
    slot_bytes: int,
    queries: Floats,
    queries_stride: int,
    group: int,  # query heads per KV head
    size: int,
    padded: int,
    query_norm: Floats,
    query_eps: float,
    rotary: Floats,
    half: int,
    scale: float,
    cap: float,
    window: int,
    sinks: Floats,
    cache: Address,
    cache_stride: int,
    panel_bytes: int,
    positions: Ints,
    rotary_rows: Ints,
    sequences: Ints,
    tables: Ints,
    tables_stride: int,
    out: Floats,
    out_stride: int,
) -> None:
    while end > first and sequences[end - 1] < 0:
        end -= 1
    rows, segments, state_size = (end - first) * group, padded // DEPTH, padded + 2 * LANES
    segment_bytes, none = panel_bytes // segments, ints_at(0)
    states = floats_at(scratch)
    scores = floats_at(scratch + 4 * rows * state_size)  # [TILE_ROWS, BLOCK]
    weights = scratch + 4 * (rows * state_size + TILE_ROWS * BLOCK)  # [BLOCK_PAGES, TILE_ROWS] slots
    slots = weights + 4 * TILE_ROWS * BLOCK  # the queries: [segments, rows]
    slots_stride, weights_stride = rows * slot_bytes, TILE_ROWS * slot_bytes
    keys = cache + 2 * kv_head * panel_bytes

    lowest, highest = 1 << 40, -1
    for row in range(rows):
        token, head = first + row // group, kv_head * group + row % group
        lowest, highest = min(lowest, earliest(positions[token], window)), max(highest, positions[token])
        turn, state = rotary + rotary_rows[token] * 2 * half, states + row * state_size
        shape_head(
            queries + token * queries_stride + head * size,
            state,
            size,
            padded,
            query_norm,
            query_eps,
            turn,
            half,
        )
        for segment in range(segments):
            source, slot = state + segment * DEPTH, slots + segment * slots_stride + row * slot_bytes
            store_operand(operand, slot, load(source), load(source + LANES))
        for i in range(0, state_size, LANES):
            store(state + i, 0.0)
        store(state + padded, sinks[head] * LOG2_E if sinks else NO_PEAK)
        state[padded + LANES] = 1.0 if sinks else 0.0

    for start in range(lowest - lowest % BLOCK, highest + 1, BLOCK):
        token = first
        while token < end:
            run, table = token, tables + sequences[token] * tables_stride + start // PAGE_SIZE
            if positions[run] < start or earliest(positions[run], window) >= start + BLOCK:
                token += 1
                continue
            # A run ends where rows stop sharing this block's pages.
            token += 1
            while token < end and earliest(positions[token], window) < start + BLOCK:
                if sequences[token] != sequences[token - 1]:
                    other = tables + sequences[token] * tables_stride + start // PAGE_SIZE
                    whole = min(positions[token - 1], positions[token]) >= start + BLOCK
                    if not (whole and same_pages(table, other, BLOCK_PAGES)):
                        break
                token += 1
            # What comes next: the following run in this block, or else the first in the next block.
            follower, later = (token, start) if token < end else (first, start + BLOCK)
            upcoming = table
            if later <= positions[follower] and later // PAGE_SIZE + BLOCK_PAGES <= tables_stride:
                upcoming = tables + sequences[follower] * tables_stride + later // PAGE_SIZE

            row, last_row = (run - first) * group, (token - first) * group
            tiles = (last_row - row + TILE_ROWS - 1) // TILE_ROWS
            step, share = -(-LINE // tiles), -(-segment_bytes // tiles)
            for part in range(tiles):
                count = (last_row - row) // (tiles - part)
                low, high = 1 << 40, 0
                for index in range(first + row // group, first + (row + count - 1) // group + 1):
                    low, high = min(low, earliest(positions[index], window)), max(high, positions[index])
                skipped = max(low - start, 0) // PAGE_SIZE
                pages = min(high - start, BLOCK - 1) // PAGE_SIZE + 1 - skipped
                own, coming, ahead = table + skipped, upcoming + skipped, keys + part * share

                for page in range(pages):
                    panel, next_panel = keys + own[page] * cache_stride, ahead + coming[page] * cache_stride
                    x, target = slots + row * slot_bytes, scores + page * PAGE_SIZE
                    run_tile(
                        tile,
                        count,
                        segments,
                        x,
                        slots_stride,
                        panel,
                        segment_bytes,
                        none,
                        next_panel,
                        segment_bytes,
                        none,
                        step,
                        target,
                        BLOCK,
                        0,
                    )
                origin = start + skipped * PAGE_SIZE
                for index in range(count):
                    position = positions[first + (row + index) // group]
                    visible_from, visible_to = earliest(position, window) - origin, position + 1 - origin
                    state, slot = states + (row + index) * state_size, weights + index * slot_bytes
                    weigh(
                        scores + index * BLOCK,
                        pages * PAGE_SIZE,
                        visible_from,
                        visible_to,
                        scale,
                        cap,
                        state,
                        padded,
                        slot,
                        weights_stride,
                        operand,
                    )
                for segment in range(segments):
                    offset, target = (
                        panel_bytes + segment * segment_bytes,
                        states + row * state_size + segment * PANEL,
                    )
                    run_tile(
                        tile,
                        count,
                        pages,
                        weights,
                        weights_stride,
                        keys + offset,
                        cache_stride,
                        own,
                        ahead + offset,
                        cache_stride,
                        coming,
                        step,
                        target,
                        state_size,
                        1,
                    )
                row += count

    for row in range(rows):
        state = states + row * state_size
        target = out + (first + row // group) * out_stride + (kv_head * group + row % group) * size
        inverse = 1.0 / splat(total(load(state + padded + LANES)))
        for i in range(0, size, LANES):
            store_some(target + i, load(state + i) * inverse, size - i)
