"""Paged flash attention. One kernel runs every task of a plan: decoding, prefill and shared prefixes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import Attention, Batch
from tailrace.kernels.triton.attention_plan import MERGES, NO_WINDOW, SHORT_QUERY, TASKS, Planner, PlanShape
from tailrace.kernels.triton.gpu import Gpu, await_inputs, dot
from tailrace.kernels.triton.pointwise import tanh
from tailrace.kernels.triton.rotary import PAGE, cache_offset

WAVES = 4  # of programs: enough to even out unequal tasks, and cheap when most find none
LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a part with no visible key makes no NaN


@triton.jit
def attend_block(
    query: tl.tensor, total: tl.tensor, peak: tl.tensor, mass: tl.tensor, cache: tl.tensor, table: tl.tensor,
    start: tl.tensor, first_key: tl.tensor, end_key: tl.tensor, position: tl.tensor, bias: tl.tensor,
    MASKED: tl.constexpr, SCALE: tl.constexpr, SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr,
    AHEAD: tl.constexpr, REACH: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One step of the online softmax, over the keys from `start`."""
    key = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
    column = tl.arange(0, query.shape[1])[None, :]
    if MASKED:
        # Unwritten slots may hold NaN, which a weight of zero would not hide.
        written = (key >= first_key) & (key < end_key)
        page = tl.load(table + key // PAGE, key // PAGE * PAGE < end_key, 0)
        live = written[:, None] & (column < SIZE)
    else:
        page = tl.load(table + key // PAGE)
        live = column < SIZE
    entries = cache + cache_offset(page, 0, key, KV_HEADS, SIZE)[:, None] + column
    scores = dot(query, tl.trans(tl.load(entries, live, 0.0).to(query.dtype)), None)
    if SOFT_CAP is not None:
        scores = tanh(scores * (SCALE / SOFT_CAP))
    UNIT: tl.constexpr = SCALE if SOFT_CAP is None else SOFT_CAP
    FACTOR: tl.constexpr = LOG2_E * UNIT
    distance = position[:, None] - key[None, :]
    if bias is not None:
        scores += tl.load(bias[:, None] - tl.minimum(tl.maximum(distance, -REACH), REACH)) * (1 / UNIT)
    if MASKED:
        scores = tl.where(
            written[None, :] & (distance >= -AHEAD) & (distance < WINDOW), scores, float("-inf")
        )
    new_peak = tl.maximum(peak, tl.max(scores, 1) * FACTOR)
    weights = tl.exp2(scores * FACTOR - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    values = tl.load(entries + KV_HEADS * PAGE * SIZE, live, 0.0).to(query.dtype)
    total = dot(weights.to(query.dtype), values, total * fade[:, None])
    return total, new_peak, mass * fade + tl.sum(weights, 1)


@triton.jit
def run_task(
    task: tl.tensor, kv_head: tl.tensor, queries: tl.tensor, cache: tl.tensor, sinks: tl.tensor,
    biases: tl.tensor, partials: tl.tensor, log_masses: tl.tensor, first_partials: tl.tensor,
    positions: tl.tensor, tables: tl.tensor, table_stride: int,
    SCALE: tl.constexpr, SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr,
    AHEAD: tl.constexpr, REACH: tl.constexpr,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    SHORT: tl.constexpr, SLOTS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A task that has all the keys of its queries overwrites them with the result."""
    table = tables + tl.load(task) * table_stride
    first_slot, end_slot = tl.load(task + 1), tl.load(task + 2)
    first_key, end_key, part = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    cache += kv_head * (PAGE * SIZE)

    slot = first_slot + tl.arange(0, SLOTS)
    row, head, used = slot // GROUP, kv_head * GROUP + slot % GROUP, slot < end_slot
    column = tl.arange(0, COLUMNS)[None, :]
    live = used[:, None] & (column < SIZE)
    queries += (row.to(tl.int64) * (KV_HEADS * GROUP) + head)[:, None] * SIZE + column
    query = tl.load(queries, live, 0.0)
    position = tl.load(positions + row, used, 0)
    bias = None if biases is None else biases + head * (2 * REACH + 1) + REACH
    total = tl.full((SLOTS, COLUMNS), 0.0, tl.float32)
    peak = tl.full((SLOTS,), NO_SCORE, tl.float32)
    mass = tl.full((SLOTS,), 0.0, tl.float32)
    if sinks is not None:
        peak = tl.where(part <= 0, tl.load(sinks + head) * LOG2_E, peak)
        mass = tl.where(part <= 0, 1.0, mass)

    # Prefill is bound by arithmetic, so the blocks that every query sees in full skip the masks.
    inner = first_key
    skipped = 0
    if not SHORT:
        inner = tl.maximum(first_key, tl.load(positions + (end_slot - 1) // GROUP) - WINDOW + 1)
        inner = (inner + KEYS - 1) // KEYS * KEYS
        inner_end = tl.minimum(end_key, tl.load(positions + first_slot // GROUP) + 1 + AHEAD) // KEYS * KEYS
        skipped = tl.maximum(inner_end - inner, 0)
        for start in range(inner, inner_end, KEYS):
            total, peak, mass = attend_block(
                query, total, peak, mass, cache, table, start, first_key, end_key, position, bias,
                False, SCALE, SOFT_CAP, WINDOW, AHEAD, REACH, KV_HEADS, SIZE, KEYS,
            )  # fmt: skip
    for edge in range(first_key // KEYS * KEYS, end_key - skipped, KEYS):
        total, peak, mass = attend_block(
            query, total, peak, mass, cache, table, edge + tl.where(edge >= inner, skipped, 0),
            first_key, end_key, position, bias,
            True, SCALE, SOFT_CAP, WINDOW, AHEAD, REACH, KV_HEADS, SIZE, KEYS,
        )  # fmt: skip

    mass = tl.maximum(mass, 1e-30)
    total *= (1 / mass)[:, None]
    if part < 0:
        tl.store(queries, total, live)
    else:
        partial = (tl.load(first_partials + row, used, 0) + part) * (KV_HEADS * GROUP) + head
        tl.store(partials + partial[:, None] * SIZE + column, total, live)
        tl.store(log_masses + partial, peak + tl.log2(mass), used)


@triton.jit(do_not_specialize=["positions", "tables", "table_stride"])
def attention_kernel(
    totals: tl.tensor, tasks: tl.tensor, queries: tl.tensor, cache: tl.tensor, sinks: tl.tensor,
    biases: tl.tensor, partials: tl.tensor, log_masses: tl.tensor, first_partials: tl.tensor,
    positions: tl.tensor, tables: tl.tensor, table_stride: int,
    SCALE: tl.constexpr, SOFT_CAP: tl.constexpr, WINDOW: tl.constexpr,
    AHEAD: tl.constexpr, REACH: tl.constexpr,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SHORT: tl.constexpr,
    SLOTS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    for index in range(tl.program_id(1), tl.load(totals + TASKS), tl.num_programs(1)):
        run_task(
            tasks + index * 6, tl.program_id(0), queries, cache, sinks, biases,
            partials, log_masses, first_partials, positions, tables, table_stride,
            SCALE, SOFT_CAP, WINDOW, AHEAD, REACH, GROUP, KV_HEADS, SIZE, SHORT, SLOTS, KEYS, COLUMNS,
        )  # fmt: skip


@triton.jit
def merge_kernel(
    out: tl.tensor, partials: tl.tensor, log_masses: tl.tensor,
    totals: tl.tensor, merges: tl.tensor, first_partials: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr,
    RUNS: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Averages each listed row's partial results by their softmax mass. Tiles are [parts, heads, columns]."""
    if DEPENDENT:
        await_inputs()
    head = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = (head < HEADS) & (column < SIZE)
    for merge in range(tl.program_id(0), tl.load(totals + MERGES), tl.num_programs(0)):
        row, parts = tl.load(merges + 2 * merge), tl.load(merges + 2 * merge + 1)
        first = tl.load(first_partials + row)
        total = tl.full((RUNS, COLUMNS), 0.0, tl.float32)
        peak = tl.full((RUNS, 1), NO_SCORE, tl.float32)
        mass = tl.full((RUNS, 1), 0.0, tl.float32)
        for done in range(0, parts, PARTS):
            part = done + tl.arange(0, PARTS)[:, None, None]
            partial = (first + part) * HEADS + head
            log_mass = tl.load(log_masses + partial, (part < parts) & (head < HEADS), NO_SCORE)
            values = tl.load(partials + partial * SIZE + column, (part < parts) & live, 0.0)
            new_peak = tl.maximum(peak, tl.max(log_mass, 0))
            weights, fade = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak)
            total = total * fade + tl.sum(values * weights, 0)
            mass = mass * fade + tl.sum(weights, 0)
            peak = new_peak
        tl.store(out + (row.to(tl.int64) * HEADS + head) * SIZE + column, total / mass, live)


class Tile(NamedTuple):
    slots: int
    keys: int
    warps: int
    stages: int


def choose_tile(gpu: Gpu, short: bool, head_size: int, columns: int, itemsize: int) -> Tile:
    """Decoding fills few slots. Hopper's matrix units take 64 anyway; elsewhere they cost registers."""
    keys = min(max(16_384 // (columns * itemsize), 16), 64)
    if itemsize == 4:
        return Tile(32 if columns <= 64 else 16, min(keys, 32), 4, 2 if columns <= 256 else 1)
    # A page's number is loaded before its keys, so five stages keep two blocks of keys in flight.
    if columns > 256:
        return Tile(16, keys, 4, 5)
    if short and gpu.generation != 9:
        # The masks of a head that is padded to its columns take registers too.
        return Tile(32, keys if head_size == columns else min(keys, 32), 4, 5)
    if columns == 256 and gpu.shared_bytes < 160_000:
        return Tile(64, keys, 4, 3)
    return Tile(64, keys, 4, 5) if short else Tile(128, keys, 8, 5)


def attend(
    gpu: Gpu,
    queries: Tensor,
    layer: Attention,
    cache: Tensor,
    batch: Batch,
    planner: Planner,
    whole: bool,
) -> None:
    """Replaces the queries by their results.

    How keys are split depends on the whole batch, so those of `whole` texts never are.
    """
    columns = max(triton.next_power_of_2(layer.head_size), 16)
    group, window = layer.heads // layer.kv_heads, layer.window or NO_WINDOW
    tables, ahead = batch.page_tables[layer.group], 0 if layer.mask == "causal" else window - 1
    keys_seen = layer.group, window, ahead, layer.mask == "cross"
    reach = 0 if layer.position_bias is None else layer.position_bias.shape[1] // 2
    for short in (True, False) if batch.longest_query > SHORT_QUERY else (True,):
        tile = choose_tile(gpu, short, layer.head_size, columns, max(queries.itemsize, cache.itemsize))
        wanted_tasks = max(2 * gpu.multiprocessors // layer.kv_heads, 1)
        plan = planner.plan(
            batch, PlanShape(short, *keys_seen, group, tile.slots, tile.keys, 1 if whole else wanted_tasks)
        )
        partials = queries.new_empty(plan.partials, layer.heads, layer.head_size, dtype=torch.float32)
        log_masses = partials.new_empty(plan.partials, layer.heads)
        gpu.launch(
            attention_kernel, (layer.kv_heads, min(len(plan.tasks), WAVES * wanted_tasks)),
            plan.totals, plan.tasks, queries, cache, layer.sinks, layer.position_bias,
            partials, log_masses, plan.first_partials, batch.positions, tables, tables.stride(0),
            SCALE=layer.scale, SOFT_CAP=layer.soft_cap or None, WINDOW=window, AHEAD=ahead, REACH=reach,
            GROUP=group, KV_HEADS=layer.kv_heads, SIZE=layer.head_size,
            SHORT=short, SLOTS=tile.slots, KEYS=tile.keys, COLUMNS=columns,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if whole:
            continue
        runs = gpu.runs_per_program(4 * columns)
        head_blocks = triton.cdiv(layer.heads, runs)
        programs = min(len(plan.merges), triton.cdiv(4 * gpu.multiprocessors, head_blocks))
        gpu.launch(
            merge_kernel, (programs, head_blocks),
            queries, partials, log_masses, plan.totals, plan.merges, plan.first_partials,
            HEADS=layer.heads, SIZE=layer.head_size, RUNS=runs, PARTS=16, COLUMNS=columns,
        )  # fmt: skip
