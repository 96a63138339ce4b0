"""Norms and rotates new keys, and writes them and their values into the paged cache.

A page holds, for each KV head, a panel of keys (its outputs are tokens) and then panels of values
(their inputs are tokens). Heads are padded with zeros to whole segments.
"""

from typing import Any

from tailrace.kernels.cpu.formats import BFLOAT16, DEPTH, FLOAT16, FLOAT32, PANEL, panel_index, store_as
from tailrace.kernels.cpu.native import (
    Address,
    Floats,
    Ints,
    Longs,
    Native,
    floats_at,
    inlined,
    ints_at,
    shorts_at,
)
from tailrace.kernels.cpu.rowwise import normalize
from tailrace.kernels.cpu.vector import LANES, load, load_some, store, store_some
from tailrace.kernels.interface import PAGE_SIZE

assert PAGE_SIZE == PANEL == DEPTH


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
def narrow(storage: int, head: Address, padded: int) -> None:
    for i in range(0, padded, LANES):
        store_as(storage, head, i, load(floats_at(head) + i))


@inlined
def scatter(source: Any, target: Any, count: int, stride: int) -> None:
    for start in range(0, count, LANES):
        for i in range(LANES):
            target[(start + i) * stride] = source[start + i]


@inlined
def put_key(storage: int, panel: Address, slot: int, head: Address, padded: int) -> None:
    if storage == FLOAT16:
        scatter(shorts_at(head), shorts_at(panel) + slot, padded, PANEL)
    else:  # a word is one float32, or a step's two bfloat16
        scatter(ints_at(head), ints_at(panel) + slot, padded if storage == FLOAT32 else padded // 2, PANEL)


@inlined
def put_value(storage: int, panels: Address, slot: int, head: Address, padded: int) -> None:
    for start in range(0, padded, PANEL):
        index = start * PAGE_SIZE + panel_index(storage, slot, 0)
        if storage == FLOAT32:
            scatter(ints_at(head) + start, ints_at(panels) + index, PANEL, 1)
        else:
            scatter(
                shorts_at(head) + start, shorts_at(panels) + index, PANEL, 2 if storage == BFLOAT16 else 1
            )


@Native
def touch_pages(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    layers: Longs,  # [layers, 3]: a cache's address, its bytes per page and its group
    positions: Ints,
    sequences: Ints,
    page_tables: Ints,
    page_tables_stride: int,
    sequence_stride: int,
) -> None:
    """Has each thread fault in other layers' new pages. Within a layer, all would wait for the same one."""
    layer = layers + 3 * column
    for row in range(first, end):
        if sequences[row] >= 0 and positions[row] % PAGE_SIZE == 0:
            table = page_tables + layer[2] * page_tables_stride + sequences[row] * sequence_stride
            page = layer[0] + table[positions[row] // PAGE_SIZE] * layer[1]
            ints_at(page)[0] = ints_at(page + layer[1] - 4)[0] = 0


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
    value_norm: Floats,
    eps: Floats,  # of the norms of queries, keys and values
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
            keys + offset, head, size, padded, key_norm, eps[1], rotary + rotary_rows[row] * 2 * half, half
        )
        narrow(storage, scratch, padded)
        put_key(storage, page, slot, scratch, padded)
        shape_head(values + offset, head, size, padded, value_norm, eps[2], rotary, 0)
        narrow(storage, scratch, padded)
        put_value(storage, page + panel_bytes, slot, scratch, padded)

        # Tiles take whole pages and zero times NaN is NaN, so the rest of a new page is cleared.
        if row + 1 == starts[sequence + 1] and row - slot >= starts[sequence]:
            for i in range(0, padded, LANES):
                store(head + i, 0.0)
            for later in range(slot + 1, PAGE_SIZE):
                put_value(storage, page + panel_bytes, later, scratch, padded)
