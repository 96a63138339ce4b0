"""The gated delta rule: token by token for short queries, and in chunks on the matrix units for prefill.

Within a chunk, what each token writes depends on the earlier writes through a triangular system, as in
"Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024). All chunks invert theirs in parallel, which
leaves a few products per chunk on the sequential path.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import Batch, DeltaNet
from tailrace.kernels.triton.attention_plan import SHORT_QUERY
from tailrace.kernels.triton.convolution import BATCH_ARGUMENTS, convolve, state_at
from tailrace.kernels.triton.gpu import Gpu, await_inputs, dot

VALUES = tl.constexpr(32)  # columns of a head's memory per program
LEVELS = tl.constexpr(5)
CHUNK = tl.constexpr(2**LEVELS.value)  # rows of the batch, whichever sequences they belong to


@triton.jit
def load_gates(
    gates: tl.tensor, live: tl.tensor, rate: tl.tensor, bias: tl.tensor, HEADS: tl.constexpr
) -> tl.tuple:
    """Write strengths and logarithms of the decays, both zero where not `live`."""
    strength = tl.sigmoid(tl.load(gates, live, 0.0).to(tl.float32))
    x = tl.load(gates + HEADS, live, 0.0).to(tl.float32) + tl.load(bias)
    small = tl.exp(-tl.abs(x))
    softplus = tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1 + small))
    return tl.where(live, strength, 0.0), tl.where(live, -tl.load(rate) * softplus, 0.0)


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def chunk_kernel(
    mixers: tl.tensor, mixed: tl.tensor, gates: tl.tensor, stride: int, rates: tl.tensor, biases: tl.tensor,
    rows: int, sequences: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, CHANNELS: tl.constexpr,
    KEYS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Per chunk and head: the matrix that turns surprises into writes, and the one that reads them."""
    if DEPENDENT:
        await_inputs()
    head, lane = tl.program_id(1), tl.arange(0, CHUNK)
    row = tl.program_id(0).to(tl.int64) * CHUNK + lane
    sequence = tl.load(sequences + row, row < rows, -1)
    strength, log_decay = load_gates(
        gates + row * stride + head, sequence >= 0, rates + head, biases + head, HEADS
    )
    column = tl.arange(0, KEYS)[None, :]
    source = mixed + row[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_SIZE + column
    live = (sequence >= 0)[:, None] & (column < KEY_SIZE)
    query, key = tl.load(source, live, 0.0), tl.load(source + KEY_HEADS * KEY_SIZE, live, 0.0)

    later, earlier = lane[:, None], lane[None, :]
    sees = (sequence[:, None] == sequence[None, :]) & (later >= earlier)
    decay = tl.exp(tl.cumsum(tl.where(later > earlier, log_decay[:, None], 0.0), 0))
    overlap = dot(key, tl.trans(key), None) * decay * strength[:, None]
    # A NaN would spread through the zeros of the products below to the chunk's other sequences.
    overlap = tl.where(sees & (later > earlier) & (tl.abs(overlap) < 2), overlap, 0.0)
    # The inverse of (1 + overlap), in diagonal blocks that double in size. A power series would cancel badly.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -overlap, 0.0))
    for level in range(1, LEVELS):
        corner = tl.where((later ^ earlier) >> level == 1, overlap, 0.0)
        inverse -= dot(dot(inverse, corner, None), inverse, None)
    mixers += (row[:, None] * HEADS + head) * (2 * CHUNK) + earlier
    tl.store(mixers, inverse * strength[None, :])
    tl.store(mixers + CHUNK, tl.where(sees, dot(query, tl.trans(key), None) * decay, 0.0))


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def delta_kernel(
    out: tl.tensor, state: tl.tensor, mixers: tl.tensor,
    mixed: tl.tensor, gates: tl.tensor, stride: int, rates: tl.tensor, biases: tl.tensor,
    starts: tl.tensor, positions: tl.tensor, tables: tl.tensor, table_stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, CHANNELS: tl.constexpr,
    VALUE_SIZE: tl.constexpr, STATE: tl.constexpr, SHORT: tl.constexpr,
    KEYS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Carries some columns of one head's memory through a sequence: a long one, if given `mixers`."""
    if DEPENDENT:
        await_inputs()
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if (end == start) | ((end - start > SHORT) == (mixers is None)):
        return
    table, position = tables + sequence * table_stride, tl.load(positions + start)
    key_index, value_index = tl.arange(0, KEYS), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    in_key, in_value = key_index < KEY_SIZE, value_index < VALUE_SIZE
    cells = (
        STATE
        - (HEADS - head) * KEY_SIZE * VALUE_SIZE
        + key_index[:, None] * VALUE_SIZE
        + value_index[None, :]
    )
    in_memory = in_key[:, None] & in_value[None, :]
    memory = tl.full((KEYS, VALUES), 0.0, tl.float32)
    if position > 0:
        memory = tl.load(state_at(state, table, position - 1, STATE) + cells, in_memory, 0.0)
    queries = mixed + head // (HEADS // KEY_HEADS) * KEY_SIZE + key_index
    keys = queries + KEY_HEADS * KEY_SIZE
    values = mixed + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + value_index
    out += head * VALUE_SIZE + value_index
    SCALE: tl.constexpr = KEY_SIZE**-0.5

    if mixers is None:
        for row in range(start.to(tl.int64), end):
            strength, log_decay = load_gates(
                gates + row * stride + head, row < end, rates + head, biases + head, HEADS
            )
            query = tl.load(queries + row * CHANNELS, in_key, 0.0).to(tl.float32)[:, None]
            key = tl.load(keys + row * CHANNELS, in_key, 0.0).to(tl.float32)[:, None]
            memory *= tl.exp(log_decay)
            surprise = tl.load(values + row * CHANNELS, in_value, 0.0) - tl.sum(memory * key, 0)
            memory += key * (surprise * strength)[None, :]
            tl.store(out + row * (HEADS * VALUE_SIZE), tl.sum(memory * query, 0) * SCALE, in_value)
    else:
        lane = tl.arange(0, CHUNK)
        for first in range(start // CHUNK * CHUNK, end, CHUNK):
            row = (first + lane).to(tl.int64)
            own = (row >= start) & (row < end)
            _strength, log_decay = load_gates(
                gates + row * stride + head, own, rates + head, biases + head, HEADS
            )
            decay_before = tl.exp(tl.cumsum(log_decay, 0))[:, None]
            decay_after = tl.exp(tl.sum(tl.where(lane[None, :] > lane[:, None], log_decay[None, :], 0.0), 1))
            row, live = row[:, None], own[:, None]
            mixer = mixers + (row * HEADS + head) * (2 * CHUNK) + lane[None, :]
            key = tl.load(keys + row * CHANNELS, live & in_key, 0.0)
            rounded = memory.to(key.dtype)
            surprise = tl.load(values + row * CHANNELS, live & in_value, 0.0) - decay_before * dot(
                key, rounded, None
            )
            writes = dot(tl.load(mixer, live & own[None, :], 0.0), surprise.to(key.dtype), None)
            read = decay_before * dot(tl.load(queries + row * CHANNELS, live & in_key, 0.0), rounded, None)
            read = dot(tl.load(mixer + CHUNK, live & own[None, :], 0.0), writes.to(key.dtype), read)
            tl.store(out + row * (HEADS * VALUE_SIZE), read * SCALE, live & in_value)
            writes *= decay_after[:, None]
            memory = dot(tl.trans(key), writes.to(key.dtype), memory * tl.exp(tl.sum(log_decay)))
    tl.store(state_at(state, table, position + end - start - 1, STATE) + cells, memory, in_memory)


def delta_net(
    gpu: Gpu, x: Tensor, layer: DeltaNet, state: Tensor, batch: Batch, dtype: torch.dtype
) -> Tensor:
    mixed = convolve(gpu, x, layer, state, batch, dtype)
    (rows, channels), heads, tables = mixed.shape, layer.value_heads, batch.page_tables[layer.group]
    inputs = mixed, x[:, channels:], x.stride(0), layer.decay_rate, layer.decay_bias
    shape = {"KEY_HEADS": layer.key_heads, "HEADS": heads, "KEY_SIZE": layer.key_size, "CHANNELS": channels}
    shape["KEYS"] = max(triton.next_power_of_2(layer.key_size), 16)
    out = x.new_zeros(rows, heads * layer.value_size, dtype=dtype)

    def carry(mixers: Tensor | None, warps: int = 4) -> None:
        gpu.launch(
            delta_kernel, (triton.cdiv(layer.value_size, VALUES.value), heads, len(batch.starts) - 1),
            out, state, mixers, *inputs, batch.starts, batch.positions, tables, tables.stride(0), **shape,
            VALUE_SIZE=layer.value_size, STATE=layer.state_size, SHORT=SHORT_QUERY,
            num_warps=warps, num_stages=2,
        )  # fmt: skip

    carry(None)
    if batch.longest_query > SHORT_QUERY:
        chunks = triton.cdiv(rows, CHUNK.value)
        mixers = mixed.new_empty(chunks * CHUNK.value, heads, 2, CHUNK.value)
        gpu.launch(chunk_kernel, (chunks, heads), mixers, *inputs, rows, batch.sequences, **shape)
        # Triton 3.6 and 3.7 compile a race into such a recurrence in Blackwell's tensor memory, which they
        # use only from four warps up (flash-linear-attention issue 945).
        carry(mixers, warps=2 if gpu.generation in (10, 11) else 4)
    return out
