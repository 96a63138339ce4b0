"""Cuts a step's attention into tasks of similar size, on the device, once for all layers of a kind.

A slot is one query head of one row, counted within one KV head: slot = row * group + head. A span is a run
of slots and the keys they read. Each sequence has its own span, and neighbours with a common prefix have one
more, together, for that prefix. A task is one tile of a span's slots and one part of its keys. A row whose
keys are in several parts gets a partial result from each, and is listed for merging.
"""

from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import Batch
from tailrace.kernels.triton.gpu import Gpu, await_inputs
from tailrace.kernels.triton.rotary import PAGE, with_own_pages

SHORT_QUERY = 8  # rows: decoding, and the verification of drafts
SMALLEST_PART = tl.constexpr(128)  # keys
SHORTEST_PREFIX = tl.constexpr(8)  # pages
NEIGHBOURS = tl.constexpr(32)  # the sequences of one program, and so the most that share one span
NO_WINDOW = 2**30

VARYING = ["starts", "positions", "lengths", "count", "fewest", "most", "window", "group", "slots"]

# The totals of a plan.
WORK, TASKS, MERGES, PARTIALS = map(tl.constexpr, range(4))


class PlanShape(NamedTuple):
    """All that a plan depends on, beside the batch."""

    short: bool  # plans the sequences of up to SHORT_QUERY rows, or else the others
    table: int
    window: int
    ahead: int  # how many later positions a query sees
    cross: bool
    group: int  # query heads per KV head
    slots: int  # per tile
    keys: int  # per tile
    wanted_tasks: int  # as many as fill the GPU


class AttentionPlan(NamedTuple):
    totals: Tensor
    tasks: (
        Tensor  # [tasks, 6]: sequence, first slot, end slot, first key, end key, part (-1 for the only one)
    )
    merges: Tensor  # [merges, 2]: row, parts
    first_partials: Tensor  # [rows]: where a row's partial results start
    partials: int  # an upper bound


@triton.jit
def query_of(
    starts: tl.tensor, positions: tl.tensor, lengths: tl.tensor,
    sequence: tl.tensor, count: int, fewest: int, most: int,
) -> tl.tuple:  # fmt: skip
    """Each sequence's first row, number of rows and first position. Those of another plan have no rows."""
    exists = (sequence >= 0) & (sequence < count)
    start = tl.load(starts + sequence, exists, 0)
    rows = tl.load(starts + sequence + 1, exists, 0) - start
    rows = tl.where((rows >= fewest) & (rows <= most), rows, 0)
    if lengths is None:
        position = tl.load(positions + start, rows > 0, 0)
    else:  # a cross attention's rows are planned as if they were the last of its keys
        position = tl.load(lengths + sequence, rows > 0, 0) - rows
    return start, rows, position


@triton.jit
def common_pages(tables: tl.tensor, table_stride: int, limit: tl.tensor) -> tl.tensor:
    """How many leading entries, up to `limit`, each table has in common with the one before it."""
    page = 0
    while page < tl.max(limit):
        index = page + tl.arange(0, 64)[None, :]
        entries, needed = tables[:, None] + index, index < limit[:, None]
        differs = tl.load(entries, needed, 0) != tl.load(entries - table_stride, needed, 0)
        limit = tl.min(tl.where(differs, index, limit[:, None]), 1)
        page += 64
    return limit


@triton.jit(do_not_specialize=[*VARYING, "tables", "table_stride"])
def share_kernel(
    totals: tl.tensor, prefixes: tl.tensor,
    starts: tl.tensor, positions: tl.tensor, lengths: tl.tensor, count: int,
    tables: tl.tensor, table_stride: int,
    fewest: int, most: int, window: int, group: int, slots: int,
    SHARES: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Finds each sequence's shared keys, and for the first of the sharers all their rows. Totals the work."""
    if DEPENDENT:
        await_inputs()
    lane = tl.arange(0, NEIGHBOURS)
    sequence = tl.program_id(0) * NEIGHBOURS + lane
    _start, rows, position = query_of(starts, positions, lengths, sequence, count, fewest, most)
    prefix = lane * 0
    shared_rows = lane * 0
    if SHARES:
        _start, _rows, previous = query_of(starts, positions, lengths, sequence - 1, count, fewest, most)
        limit = tl.where(lane > 0, tl.minimum(position, previous) // PAGE, 0)
        link = common_pages(tables + sequence * table_stride, table_stride, limit)
        # Linked sequences share only what all of them have, so a link far shorter than the next is cut.
        distance = lane[None, :] - lane[:, None]
        nearby = tl.max(tl.where(tl.abs(distance) <= 1, link[None, :], 0), 1)
        linked = (link >= SHORTEST_PREFIX) & (2 * link >= nearby)
        chain = tl.cumsum(1 - linked.to(tl.int32), 0)
        together = chain[:, None] == chain[None, :]
        prefix = tl.min(tl.where(together & linked[None, :], link[None, :] * PAGE, 2**30), 1) % 2**30
        shared_rows = tl.where(linked | (prefix == 0), 0, tl.sum(tl.where(together, rows[None, :], 0), 1))
    tl.store(prefixes + 2 * sequence, prefix, sequence < count)
    tl.store(prefixes + 2 * sequence + 1, shared_rows, sequence < count)
    keys = tl.minimum(position - prefix, window - 1) + rows
    work = tl.cdiv(rows * group, slots) * tl.cdiv(keys, SMALLEST_PART)
    work += tl.cdiv(shared_rows * group, slots) * tl.cdiv(prefix, SMALLEST_PART)
    tl.atomic_add(totals + WORK, tl.sum(work))


@triton.jit
def reserve(total: tl.tensor, amounts: tl.tensor) -> tl.tensor:
    """Takes `amounts` from a list that all programs add to, and returns where each starts."""
    return tl.atomic_add(total, tl.sum(amounts)) + tl.cumsum(amounts, 0) - amounts


@triton.jit
def list_tasks(
    totals: tl.tensor, tasks: tl.tensor, sequence: tl.tensor, start: tl.tensor, rows: tl.tensor,
    position: tl.tensor, first_key: tl.tensor, end_key: tl.tensor, first_part: tl.tensor, parts: tl.tensor,
    window: int, ahead: int, group: int, slots: int, tile_keys: int,
) -> None:  # fmt: skip
    """Lists the tasks of one span per sequence. The last tiles read the most keys, so they come first."""
    tiles = tl.cdiv(rows * group, slots)
    first_task = reserve(totals + TASKS, tiles * parts)
    for done in range(0, tl.max(tiles * parts), 8):
        index = done + tl.arange(0, 8)[:, None]
        live = index < tiles * parts
        part = index % parts
        slot = (tiles - 1 - index // parts) * slots
        end_slot = tl.minimum(slot + slots, rows * group)
        low = tl.maximum(first_key, position + slot // group - window + 1)
        high = tl.minimum(end_key, position + (end_slot - 1) // group + 1 + ahead)
        blocks = tl.cdiv(high, tile_keys) - low // tile_keys
        task = tasks + (first_task + index) * 6
        tl.store(task, sequence[None, :], live)
        tl.store(task + 1, start * group + slot, live)
        tl.store(task + 2, start * group + end_slot, live)
        tl.store(task + 3, tl.maximum(low, (low // tile_keys + blocks * part // parts) * tile_keys), live)
        tl.store(
            task + 4, tl.minimum(high, (low // tile_keys + blocks * (part + 1) // parts) * tile_keys), live
        )
        tl.store(task + 5, first_part + part, live)


@triton.jit(do_not_specialize=[*VARYING, "ahead", "tile_keys", "wanted"])
def plan_kernel(
    totals: tl.tensor, tasks: tl.tensor, merges: tl.tensor, first_partials: tl.tensor, prefixes: tl.tensor,
    starts: tl.tensor, positions: tl.tensor, lengths: tl.tensor, count: int,
    fewest: int, most: int, window: int, group: int, slots: int, ahead: int, tile_keys: int, wanted: int,
    SHARES: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    sequence = tl.program_id(0) * NEIGHBOURS + tl.arange(0, NEIGHBOURS)
    start, rows, position = query_of(starts, positions, lengths, sequence, count, fewest, most)
    prefix = tl.load(prefixes + 2 * sequence, sequence < count, 0)
    # Rounding the parts down keeps the tasks of all split spans within wanted.
    part_size = tl.maximum(tl.cdiv(tl.load(totals + WORK), wanted), 1) * SMALLEST_PART
    own_parts = tl.maximum((tl.minimum(position - prefix, window - 1) + rows) // part_size, 1)
    shared_parts = tl.maximum(prefix // part_size, 1)
    parts = own_parts + tl.where(prefix > 0, shared_parts, 0)
    if SHARES:
        shared_rows = tl.load(prefixes + 2 * sequence + 1, sequence < count, 0)
        list_tasks(
            totals, tasks, sequence, start, shared_rows, position, 0, prefix, 0, shared_parts,
            window, ahead, group, slots, tile_keys,
        )  # fmt: skip
    first_part = tl.where(parts > 1, parts - own_parts, -1)
    list_tasks(
        totals, tasks, sequence, start, rows, position, prefix, position + rows, first_part, own_parts,
        window, ahead, group, slots, tile_keys,
    )  # fmt: skip

    merged_rows = tl.where(parts > 1, rows, 0)
    if tl.max(merged_rows) > 0:
        first_merge = reserve(totals + MERGES, merged_rows)
        first_partial = reserve(totals + PARTIALS, merged_rows * parts)
        for done in range(0, tl.max(merged_rows), 8):
            index = done + tl.arange(0, 8)[:, None]
            live = index < merged_rows
            tl.store(merges + 2 * (first_merge + index), start + index, live)
            tl.store(merges + 2 * (first_merge + index) + 1, parts[None, :], live)
            tl.store(first_partials + start + index, first_partial + index * parts, live)


def make_plan(gpu: Gpu, batch: Batch, shape: PlanShape) -> AttentionPlan:
    """Every size is a bound that holds whatever the batch's tensors contain, as a graph needs."""
    rows, count = len(batch.tokens), len(batch.starts) - 1
    shares = shape.short and shape.window == NO_WINDOW
    fewest, most = (1, SHORT_QUERY) if shape.short else (SHORT_QUERY + 1, 2**30)
    spans = min(count, rows // fewest)
    planned_rows = min(rows, spans * min(most, batch.longest_query))
    shared_rows = planned_rows if shares and spans > 1 else 0
    spans += spans // 2 if shares else 0
    tiles = spans + (planned_rows + shared_rows) * shape.group // shape.slots
    # A split task yields a partial result for each of its rows; so do the two spans of a row with a prefix.
    partials = shape.wanted_tasks * shape.slots // shape.group + 2 * shared_rows

    new = batch.starts.new_empty
    totals = torch.zeros(4, dtype=torch.int32, device=batch.starts.device)
    plan = AttentionPlan(
        totals, new(tiles + shape.wanted_tasks, 6), new(min(rows, partials), 2), new(rows), partials
    )
    prefixes, tables = new(count, 2), batch.page_tables[shape.table]
    grid = (triton.cdiv(count, NEIGHBOURS.value),)
    sizes = fewest, most, shape.window, shape.group, shape.slots
    queries = batch.starts, batch.positions, batch.source_lengths if shape.cross else None, count
    gpu.launch(
        share_kernel, grid, totals, prefixes, *queries, tables, tables.stride(0), *sizes, SHARES=shares
    )
    gpu.launch(
        plan_kernel, grid, totals, plan.tasks, plan.merges, plan.first_partials, prefixes, *queries,
        *sizes, shape.ahead, shape.keys, shape.wanted_tasks, SHARES=shares,
        num_warps=1,  # with more, Triton 3.6 and 3.7 fail to compile some variants
    )  # fmt: skip
    return plan


class Planner:
    """What one batch's layers share."""

    def __init__(self, gpu: Gpu, batch: Batch):
        self.gpu, self.batch = gpu, batch
        self.plans: dict[tuple[int, PlanShape], AttentionPlan] = {}

    @cached_property
    def with_own_pages(self) -> Batch:
        return with_own_pages(self.batch)

    def plan(self, batch: Batch, shape: PlanShape) -> AttentionPlan:
        """For the batch itself, or the one with its own pages."""
        if (key := (id(batch), shape)) not in self.plans:
            self.plans[key] = make_plan(self.gpu, batch, shape)
        return self.plans[key]
