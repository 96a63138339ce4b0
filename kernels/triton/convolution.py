"""What precedes the delta rule: the causal convolution, SiLU, and the norm of queries and keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import Batch, DeltaNet
from tailrace.kernels.triton.gpu import Gpu, await_inputs
from tailrace.kernels.triton.norm import own_runs
from tailrace.kernels.triton.rotary import PAGE

BATCH_ARGUMENTS = ["rows", "sequences", "starts", "positions", "tables", "table_stride"]


@triton.jit
def state_at(state: tl.tensor, table: tl.tensor, position: tl.tensor, STATE: tl.constexpr) -> tl.tensor:
    """The state that is kept in the page of `position`. It must not be read for position -1."""
    return state + tl.load(table + position // PAGE, position >= 0, 0).to(tl.int64) * STATE


@triton.jit
def past_input(
    x: tl.tensor, stride: int, saved: tl.tensor, start: tl.tensor, first_position: tl.tensor,
    row: tl.tensor, channel: tl.tensor, live: tl.tensor, TAPS: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A sequence's input at `row`, which for rows before its start is in the saved state."""
    fresh = tl.load(x + row.to(tl.int64) * stride + channel, live & (row >= start), 0.0).to(tl.float32)
    older = saved + (row - start + TAPS - 1) * CHANNELS + channel
    return fresh + tl.load(older, live & (row < start) & (row - start + first_position >= 0), 0.0)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def convolve_kernel(
    out: tl.tensor, x: tl.tensor, stride: int, weights: tl.tensor, state: tl.tensor, rows: int,
    sequences: tl.tensor, starts: tl.tensor, positions: tl.tensor, tables: tl.tensor, table_stride: int,
    KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, STATE: tl.constexpr,
    RUNS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Channels go in runs of KEY_SIZE, of which the first are the heads of queries and keys."""
    if DEPENDENT:
        await_inputs()
    row, run = own_runs(tl.program_id(0), (CHANNELS + KEY_SIZE - 1) // KEY_SIZE, RUNS)
    column = tl.arange(0, COLUMNS)[None, :]
    channel = run * KEY_SIZE + column
    sequence = tl.load(sequences + row, row < rows, -1)
    live = (sequence >= 0) & (column < KEY_SIZE) & (channel < CHANNELS)
    start = tl.load(starts + sequence, sequence >= 0, 0)
    first_position = tl.load(positions + start, sequence >= 0, 0)
    saved = state_at(state, tables + sequence * table_stride, first_position - 1, STATE)
    total = tl.full((RUNS, COLUMNS), 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = past_input(
            x, stride, saved, start, first_position, row + (tap + 1 - TAPS), channel, live, TAPS, CHANNELS
        )
        total += inputs * tl.load(weights + tap * CHANNELS + channel, live, 0.0)
    total *= tl.sigmoid(total)
    total *= tl.where(run < 2 * KEY_HEADS, tl.rsqrt(tl.sum(total * total, 1)[:, None] + 1e-6), 1.0)
    tl.store(out + row * CHANNELS + channel, total, live)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def save_inputs_kernel(
    x: tl.tensor, stride: int, state: tl.tensor,
    starts: tl.tensor, positions: tl.tensor, tables: tl.tensor, table_stride: int,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, STATE: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    sequence = tl.program_id(0)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if end > start:
        table, first_position = tables + sequence * table_stride, tl.load(positions + start)
        tap = tl.arange(0, LANES)[:, None]
        channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        live = (tap < TAPS - 1) & (channel < CHANNELS)
        saved = state_at(state, table, first_position - 1, STATE)
        inputs = past_input(
            x, stride, saved, start, first_position, end - (TAPS - 1) + tap, channel, live, TAPS, CHANNELS
        )
        tl.debug_barrier()  # the inputs may shift within one page
        target = state_at(state, table, first_position + end - start - 1, STATE)
        tl.store(target + tap * CHANNELS + channel, inputs, live)


def convolve(gpu: Gpu, x: Tensor, layer: DeltaNet, state: Tensor, batch: Batch, dtype: torch.dtype) -> Tensor:
    """Returns queries, keys and values, and leaves each sequence's last inputs in its state."""
    (taps, channels), tables = layer.convolution.shape, batch.page_tables[layer.group]
    out = x.new_empty(len(x), channels, dtype=dtype)
    pages = batch.starts, batch.positions, tables, tables.stride(0)
    shape = {"TAPS": taps, "CHANNELS": channels, "STATE": layer.state_size}
    runs, lanes = gpu.runs_per_program(layer.key_size), triton.next_power_of_2(taps)
    gpu.launch(
        convolve_kernel, (triton.cdiv(len(x) * triton.cdiv(channels, layer.key_size), runs),),
        out, x, x.stride(0), layer.convolution, state, len(x), batch.sequences, *pages, **shape,
        KEY_HEADS=layer.key_heads, KEY_SIZE=layer.key_size,
        RUNS=runs, COLUMNS=triton.next_power_of_2(layer.key_size),
    )  # fmt: skip
    gpu.launch(
        save_inputs_kernel, (len(batch.starts) - 1, triton.cdiv(channels, 512)),
        x, x.stride(0), state, *pages, **shape, LANES=lanes, COLUMNS=512,
    )  # fmt: skip
    return out
