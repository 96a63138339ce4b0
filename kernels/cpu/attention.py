"""Paged attention on the matmul's tiles, with the query heads of one KV head as rows.

Rows take in their context in blocks at fixed positions, with a running softmax, so a row's result is
the same however rows are grouped. Neighbouring rows whose block lies in the same pages form a run and
pass over it together: that covers both a prompt's rows and sequences with a common prefix.
"""

from typing import Any

import numpy as np

from tailrace.kernels.cpu.cache import shape_head
from tailrace.kernels.cpu.formats import DEPTH, PANEL, store_slot
from tailrace.kernels.cpu.functions import LOG2_E
from tailrace.kernels.cpu.native import Address, Floats, Ints, Native, floats_at, inlined, ints_at
from tailrace.kernels.cpu.softmax import (
    NO_PEAK,
    PEAK,
    SUMS,
    cap_and_bias,
    finish_softmax,
    mask,
    raise_peak,
    start_softmax,
    weigh,
)
from tailrace.kernels.cpu.tile import LINE, TILE_ROWS, WIDEN, WIDEN_ROWS, run_tile
from tailrace.kernels.cpu.vector import LANES, load
from tailrace.kernels.interface import PAGE_SIZE

BLOCK_PAGES = 8
BLOCK = BLOCK_PAGES * PAGE_SIZE
TASK_ROWS = 192


def scratch_bytes(rows: int, padded: int) -> int:
    return 4 * (rows * (2 * padded + SUMS) + 2 * TILE_ROWS * BLOCK + 2 * padded * BLOCK + LANES)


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
    tile_rows: int,
    wide_tile: Address,  # if not null, long runs use it on a widened copy of each block
    operand: int,
    slot_bytes: int,
    queries: Floats,
    queries_stride: int,
    group: int,  # query heads per KV head
    size: int,
    padded: int,
    query_norm: Floats,
    eps: Floats,  # of the norms of queries, keys and values
    rotary: Floats,
    half: int,
    scale: float,
    cap: float,
    window: int,
    sinks: Floats,
    biases: Floats,
    reach: int,
    cache: Address,
    cache_stride: int,
    panel_bytes: int,
    positions: Ints,
    rotary_rows: Ints,
    sequences: Ints,
    source_lengths: Ints,  # if not null, a row sees so many positions, wherever it is
    tables: Ints,
    tables_stride: int,
    out: Floats,
    out_stride: int,
) -> None:
    while end > first and sequences[end - 1] < 0:
        end -= 1
    rows, segments, state_size = (end - first) * group, padded // DEPTH, SUMS + padded
    segment_bytes, none = panel_bytes // segments, ints_at(0)
    states = floats_at(scratch)
    scores = floats_at(scratch + 4 * rows * state_size)  # [TILE_ROWS, BLOCK]
    weights = scratch + 4 * (rows * state_size + TILE_ROWS * BLOCK)  # [BLOCK_PAGES, TILE_ROWS] slots
    slots = weights + 4 * TILE_ROWS * BLOCK  # the queries: [segments, rows]
    slots_stride, weights_stride = rows * slot_bytes, TILE_ROWS * slot_bytes
    wide = slots + segments * slots_stride  # [BLOCK_PAGES, keys and values] panels
    in_order = ints_at(wide + 8 * padded * BLOCK)  # their page table
    keys = cache + 2 * kv_head * panel_bytes
    exponent = np.float32((cap if cap else scale) * LOG2_E)  # scores become powers of two

    def earliest(token: int) -> int:
        return max(positions[token] - window + 1, 0)

    def latest(token: int) -> int:
        return source_lengths[sequences[token]] - 1 if source_lengths else positions[token]

    def pages_of(token: int, start: int) -> Ints:
        return tables + sequences[token] * tables_stride + start // PAGE_SIZE

    def begin(row: int) -> None:
        token, head = first + row // group, kv_head * group + row % group
        query, state = queries + token * queries_stride + head * size, states + row * state_size
        shape_head(
            query, state, size, padded, query_norm, eps[0], rotary + rotary_rows[token] * 2 * half, half
        )
        for segment in range(segments):
            source, slot = state + segment * DEPTH, slots + segment * slots_stride + row * slot_bytes
            store_slot(operand, slot, load(source), load(source + LANES))
        start_softmax(state, state_size, sinks, head)

    def end_of_run(run: int, start: int) -> int:
        token = run + 1
        while token < end and earliest(token) < start + BLOCK:
            if sequences[token] != sequences[token - 1]:
                whole = min(latest(token - 1), latest(token)) >= start + BLOCK
                if not (whole and same_pages(pages_of(run, start), pages_of(token, start), BLOCK_PAGES)):
                    break
            token += 1
        return token

    def widen(own: Ints, pages: int) -> None:
        for page in range(pages):
            stored, copy = (
                (keys + own[page] * cache_stride, 0, none),
                floats_at(wide + 4 * page * panel_bytes),
            )
            run_tile(tile, WIDEN, 2 * segments, 0, 0, stored, stored, 0, copy, 0, 0)
            in_order[page] = page

    def pass_over(
        row: int, count: int, start: int, block: Any, ahead: Address, coming: Ints, step: int
    ) -> None:
        """One tile of rows takes in the pages that it can see of one block."""
        code, base, stride, own, segment_size = block
        token, head = first + row // group, row % group
        low, high = start + BLOCK, 0
        for each in range(token, first + (row + count - 1) // group + 1):
            low, high = min(low, earliest(each)), max(high, latest(each))
        skipped = max(low - start, 0) // PAGE_SIZE
        pages = min(high - start, BLOCK - 1) // PAGE_SIZE + 1 - skipped
        own, coming, start, seen = (
            own + skipped,
            coming + skipped,
            start + skipped * PAGE_SIZE,
            pages * PAGE_SIZE,
        )
        x, state = slots + row * slot_bytes, states + row * state_size

        for page in range(pages):
            now = (base + own[page] * stride, segment_size, none)
            later = (ahead + coming[page] * cache_stride, segment_bytes, none)
            run_tile(
                code, count, segments, x, slots_stride, now, later, step, scores + page * PANEL, BLOCK, 0
            )
        for index in range(count):
            line = scores + index * BLOCK
            cap_and_bias(
                line, seen, scale, cap, biases, reach, kv_head * group + head, start - positions[token]
            )
            mask(line, seen, earliest(token) - start, latest(token) + 1 - start)
            if state[index * state_size + PEAK] <= NO_PEAK / 2:
                raise_peak(line, seen, exponent, state + index * state_size, state_size)
            token, head = (token + 1, 0) if head + 1 == group else (token, head + 1)
        for index in range(count):
            line, slot = scores + index * BLOCK, weights + index * slot_bytes
            weigh(line, seen, exponent, state + index * state_size, state_size, operand, slot, weights_stride)
        for segment in range(segments):
            index, sums = segments + segment, state + SUMS + segment * PANEL
            now = (base + index * segment_size, stride, own)
            later = (ahead + index * segment_bytes, cache_stride, coming)
            run_tile(code, count, pages, weights, weights_stride, now, later, step, sums, state_size, 1)

    lowest, highest = 1 << 40, -1
    for token in range(first, end):
        lowest, highest = min(lowest, earliest(token)), max(highest, latest(token))
    for row in range(rows):
        begin(row)

    for start in range(lowest - lowest % BLOCK, highest + 1, BLOCK):
        run = first
        while run < end:
            if latest(run) < start or earliest(run) >= start + BLOCK:
                run += 1
                continue
            after = end_of_run(run, start)
            # The tiles prefetch what comes next: the following run, or else the first in the next block.
            follower, later = (after, start) if after < end else (first, start + BLOCK)
            if later > latest(follower) or later // PAGE_SIZE + BLOCK_PAGES > tables_stride:
                follower, later = run, start
            row, last = (run - first) * group, (after - first) * group
            block, most, line = (
                (tile, keys, cache_stride, pages_of(run, start), segment_bytes),
                tile_rows,
                LINE,
            )
            if wide_tile and last - row >= 2 * WIDEN_ROWS:
                widen(pages_of(run, start), min(latest(after - 1) - start, BLOCK - 1) // PAGE_SIZE + 1)
                block = (wide_tile, wide, 4 * panel_bytes, in_order, 2 * segment_bytes)
                most, line = TILE_ROWS, LINE // 2
            tiles = (last - row + most - 1) // most
            step, share = (line + tiles - 1) // tiles, (segment_bytes + tiles - 1) // tiles
            for part in range(tiles):
                count = (last - row) // (tiles - part)
                pass_over(row, count, start, block, keys + part * share, pages_of(follower, later), step)
                row += count
            run = after

    for row in range(rows):
        target = out + (first + row // group) * out_stride + (kv_head * group + row % group) * size
        finish_softmax(states + row * state_size, target, size)
