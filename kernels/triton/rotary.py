"""What precedes attention, in one kernel: per-head norms, the rotation and the write to the cache."""

from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import PAGE_SIZE, Attention, Batch
from tailrace.kernels.triton.gpu import Gpu, await_inputs
from tailrace.kernels.triton.norm import own_runs

PAGE = tl.constexpr(PAGE_SIZE)


def cache_shape(layer: Attention, pages: int) -> tuple[int, ...]:
    """Keys, then values. One head's part of a page is contiguous."""
    return pages, 2, layer.kv_heads, PAGE_SIZE, layer.head_size


def with_own_pages(batch: Batch) -> Batch:
    """Gives each whole text pages of its own, in a cache of `own_pages` that lasts for one layer."""
    count = partial(torch.arange, dtype=torch.int32, device=batch.starts.device)
    firsts = batch.starts[:-1] // PAGE_SIZE + count(len(batch.starts) - 1)
    return replace(
        batch, page_tables=firsts[None, :, None] + count(triton.cdiv(batch.longest_query, PAGE_SIZE))
    )


def own_pages(batch: Batch) -> int:
    return len(batch.tokens) // PAGE_SIZE + len(batch.starts)


@triton.jit
def cache_offset(
    page: tl.tensor, head: tl.tensor, position: tl.tensor, KV_HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Where a key starts. The head of its value is KV_HEADS further on."""
    return page.to(tl.int64) * (2 * KV_HEADS * PAGE * SIZE) + (head * PAGE + position % PAGE) * SIZE


@triton.jit
def load_heads(
    heads: tl.tensor, live: tl.tensor, weight: tl.tensor, eps: float,
    rotary: tl.tensor, rotary_rows: tl.tensor, SIZE: tl.constexpr, HALF: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Normed and rotated heads, [runs, COLUMNS], from pointers to their starts."""
    column = tl.arange(0, COLUMNS)[None, :]
    x = tl.load(heads + column, live & (column < SIZE), 0.0).to(tl.float32)
    if weight is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
        x *= shrink * tl.load(weight + column, column < SIZE, 0.0)
    if rotary is not None:
        turns = live & (column < 2 * HALF)
        partner = (column + HALF) % (2 * HALF)
        other = tl.load(heads + partner, turns, 0.0).to(tl.float32)
        if weight is not None:
            other *= shrink * tl.load(weight + partner, column < 2 * HALF, 0.0)
        angles = rotary + tl.load(rotary_rows, live, 0).to(tl.int64) * (2 * HALF)
        angles += column % HALF
        sine = tl.load(angles + HALF, turns, 0.0)
        x = x * tl.load(angles, turns, 1.0) + other * tl.where(column < HALF, -sine, sine)
    return x


@triton.jit(do_not_specialize=["rows", "sequences", "positions", "rotary_rows", "tables", "table_stride"])
def rotary_kernel(
    queries: tl.tensor, cache: tl.tensor, qkv: tl.tensor, stride: int, rows: int, rotary: tl.tensor,
    sequences: tl.tensor, positions: tl.tensor, rotary_rows: tl.tensor, tables: tl.tensor, table_stride: int,
    query_weight: tl.tensor, query_eps: float, key_weight: tl.tensor, key_eps: float,
    value_weight: tl.tensor, value_eps: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    RUNS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs take the queries. The others take keys and values in turn."""
    if DEPENDENT:
        await_inputs()
    column = tl.arange(0, COLUMNS)[None, :]
    block = tl.program_id(0) - (rows * HEADS + RUNS - 1) // RUNS
    if HEADS > 0 and block < 0:
        row, head = own_runs(tl.program_id(0), HEADS, RUNS)
        live = tl.load(sequences + row, row < rows, -1) >= 0
        source = qkv + row * stride + head * SIZE
        x = load_heads(source, live, query_weight, query_eps, rotary, rotary_rows + row, SIZE, HALF, COLUMNS)
        tl.store(queries + (row * HEADS + head) * SIZE + column, x, (row < rows) & (column < SIZE))
    else:
        row, head = own_runs(block // 2, KV_HEADS, RUNS)
        sequence = tl.load(sequences + row, row < rows, -1)
        position = tl.load(positions + row, row < rows, 0)
        live = sequence >= 0
        page = tl.load(tables + sequence * table_stride + position // PAGE, live, 0)
        head += block % 2 * KV_HEADS
        source = qkv + row * stride + (HEADS + head) * SIZE
        if block % 2 == 0:
            x = load_heads(source, live, key_weight, key_eps, rotary, rotary_rows + row, SIZE, HALF, COLUMNS)
        else:
            x = load_heads(source, live, value_weight, value_eps, None, None, SIZE, HALF, COLUMNS)
        tl.store(
            cache + cache_offset(page, head, position, KV_HEADS, SIZE) + column, x, live & (column < SIZE)
        )


def rotate_and_store(
    gpu: Gpu, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch, dtype: torch.dtype
) -> Tensor:
    """Returns the queries, which are zero in padding rows."""
    rows, tables = len(qkv), batch.page_tables[layer.group]
    queries = qkv.new_empty(rows, layer.heads * layer.head_size, dtype=dtype)
    runs = gpu.runs_per_program(layer.head_size)
    blocks = triton.cdiv(rows * layer.heads, runs) + 2 * layer.stores * triton.cdiv(
        rows * layer.kv_heads, runs
    )
    norms = [
        argument
        for norm in (layer.query_norm, layer.key_norm, layer.value_norm)
        for argument in ((norm.weight, float(norm.eps)) if norm else (None, 0.0))
    ]
    gpu.launch(
        rotary_kernel, (blocks,), queries, cache, qkv, qkv.stride(0), rows, layer.rotary,
        batch.sequences, batch.positions, batch.rotary_rows, tables, tables.stride(0), *norms,
        HEADS=layer.heads, KV_HEADS=layer.kv_heads, SIZE=layer.head_size,
        HALF=0 if layer.rotary is None else layer.rotary.shape[1] // 2,
        RUNS=runs, COLUMNS=triton.next_power_of_2(layer.head_size),
    )  # fmt: skip
    return queries
