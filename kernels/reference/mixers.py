"""The operations that look across tokens, one sequence at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import PAGE_SIZE, Attention, Batch, DeltaNet, Pooling
from tailrace.kernels.reference.pointwise import normalize


def sequences(batch: Batch) -> Iterator[tuple[int, slice, Tensor]]:
    """Each sequence's index, its rows and their positions."""
    for index, (start, end) in enumerate(pairwise(batch.starts.tolist())):
        if end > start:
            yield index, slice(start, end), batch.positions[start:end]


def rotate(x: Tensor, table: Tensor | None, batch: Batch) -> Tensor:
    if table is None:
        return x
    cos, sin = table[batch.rotary_rows, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def cache_entries(kv: Tensor, layer: Attention, batch: Batch) -> Tensor:
    """[rows, 2, kv_heads, head_size]. A cache holds these as [pages, PAGE_SIZE, ...]."""
    keys, values = kv.float().unflatten(1, (2, layer.kv_heads, layer.head_size)).unbind(1)
    keys = rotate(normalize(keys, layer.key_norm), layer.rotary, batch)
    return torch.stack([keys, normalize(values, layer.value_norm)], dim=1)


def cache_slots(layer: Attention, batch: Batch, sequence: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    return batch.page_tables[layer.group, sequence, positions // PAGE_SIZE], positions % PAGE_SIZE


def store(kv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> None:
    entries = cache_entries(kv, layer, batch).to(cache.dtype)
    for index, rows, positions in sequences(batch):
        cache[cache_slots(layer, batch, index, positions)] = entries[rows]


def visible(layer: Attention, offsets: Tensor) -> Tensor:
    """Whether a query sees the key that lies each offset after it."""
    near = offsets.abs() < (layer.window or torch.inf)
    return near & (offsets <= 0) if layer.mask == "causal" else near


def attend(qkv: Tensor, layer: Attention, cache: Tensor | None, batch: Batch) -> Tensor:
    width = layer.heads * layer.head_size
    queries = qkv[:, :width].float().unflatten(1, (layer.heads, layer.head_size))
    queries = rotate(normalize(queries, layer.query_norm), layer.rotary, batch)
    if cache is None:
        entries = cache_entries(qkv[:, width:], layer, batch)
    elif layer.stores:
        store(qkv[:, width:], layer, cache, batch)

    out = torch.zeros_like(queries)
    for index, rows, positions in sequences(batch):
        first, end = int(positions[0]), int(positions[-1]) + 1
        if layer.mask == "cross":
            assert batch.source_lengths is not None
            end = int(batch.source_lengths[index])
        seen = torch.arange(max(first - layer.window + 1, 0) if layer.window else 0, end, device=qkv.device)
        context = entries[rows] if cache is None else cache[cache_slots(layer, batch, index, seen)].float()
        keys, values = context.repeat_interleave(layer.heads // layer.kv_heads, dim=2).unbind(1)
        scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) * layer.scale
        if layer.soft_cap:
            scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
        offsets = seen - positions[:, None]
        if layer.position_bias is not None:
            reach = layer.position_bias.shape[1] // 2
            scores = scores + layer.position_bias[:, reach + offsets.clamp(-reach, reach)]
        scores = scores.masked_fill(~visible(layer, offsets), -torch.inf)
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, len(positions), 1)], dim=-1)
        out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(seen)], values)
    return out.flatten(1)


def pool_rows(rows: Tensor, pooling: Pooling) -> Tensor:
    match pooling:
        case "mean":
            return rows.mean(0)
        case "mean_sqrt_len":
            return rows.sum(0) / len(rows) ** 0.5
        case "weighted_mean":
            weights = torch.arange(1.0, len(rows) + 1, device=rows.device)
            return weights @ rows / weights.sum()
        case "max":
            return rows.amax(0)
    return rows[0 if pooling == "first" else -1]


def pool(x: Tensor, pooling: Pooling, starts: Tensor, ends: Tensor) -> Tensor:
    out = x.new_zeros(len(starts), x.shape[1], dtype=torch.float32)
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        if end > start:
            out[index] = pool_rows(x[start:end].float(), pooling)
    return out


def delta_rule(x: Tensor, layer: DeltaNet, state: Tensor, batch: Batch) -> Tensor:
    taps, channels = layer.convolution.shape
    inputs, strengths, decays = x.float().split([channels, layer.value_heads, layer.value_heads], dim=1)
    strengths = strengths.sigmoid()
    decays = torch.exp(-layer.decay_rate * functional.softplus(decays + layer.decay_bias))
    out = inputs.new_zeros(len(x), layer.value_heads, layer.value_size)
    key_columns = layer.key_heads * layer.key_size

    for index, rows, positions in sequences(batch):
        table = batch.page_tables[layer.group, index]
        first, last = int(positions[0]), int(positions[-1])
        saved = state[table[(first - 1) // PAGE_SIZE]] if first else torch.zeros_like(state[0])
        past = saved[: (taps - 1) * channels].view(taps - 1, channels)
        memory = saved[past.numel() :].view(layer.value_heads, layer.key_size, layer.value_size)
        history = torch.cat([past, inputs[rows]])
        mixed = functional.silu((history.unfold(0, taps, 1) * layer.convolution.T).sum(-1))
        directions = mixed[:, : 2 * key_columns].unflatten(1, (2, layer.key_heads, layer.key_size))
        directions = directions * torch.rsqrt(directions.square().sum(-1, keepdim=True) + 1e-6)
        queries, keys = directions.repeat_interleave(layer.value_heads // layer.key_heads, dim=2).unbind(1)
        values = mixed[:, 2 * key_columns :].unflatten(1, (layer.value_heads, layer.value_size))
        for row, query, key, value in zip(range(rows.start, rows.stop), queries, keys, values, strict=True):
            memory = memory * decays[row, :, None, None]
            surprise = (value - (memory * key[..., None]).sum(1)) * strengths[row, :, None]
            memory = memory + key[..., None] * surprise[:, None]
            out[row] = (memory * query[..., None]).sum(1) * layer.key_size**-0.5
        state[table[last // PAGE_SIZE]] = torch.cat([history[len(positions) :].flatten(), memory.flatten()])
    return out.flatten(1)
