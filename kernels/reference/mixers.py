"""The operations that look across tokens, one sequence at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import PAGE_SIZE, Attention, Batch, DeltaNet
from tailrace.kernels.reference.pointwise import normalize


def sequences(batch: Batch, group: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each sequence's rows, their positions, and its page table."""
    for index, (start, end) in enumerate(pairwise(batch.starts.tolist())):
        if end > start:
            yield slice(start, end), batch.positions[start:end], batch.page_tables[group, index]


def rotate(x: Tensor, table: Tensor | None, batch: Batch) -> Tensor:
    if table is None:
        return x
    cos, sin = table[batch.rotary_rows, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def attend(qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> Tensor:
    """The cache is [pages, PAGE_SIZE, 2, kv_heads, head_size]."""
    heads = qkv.float().unflatten(1, (-1, layer.head_size))
    queries = rotate(normalize(heads[:, : layer.heads], layer.query_norm), layer.rotary, batch)
    if layer.stores:
        keys, values = heads[:, layer.heads :].chunk(2, dim=1)
        keys = rotate(normalize(keys, layer.key_norm), layer.rotary, batch)
        entries = torch.stack([keys, normalize(values, layer.value_norm)], dim=1).to(cache.dtype)
        for rows, positions, table in sequences(batch, layer.group):
            cache[table[positions // PAGE_SIZE], positions % PAGE_SIZE] = entries[rows]

    out = torch.zeros_like(queries)
    for rows, positions, table in sequences(batch, layer.group):
        window = layer.window or int(positions[-1]) + 1
        seen = torch.arange(max(int(positions[0]) - window + 1, 0), int(positions[-1]) + 1, device=qkv.device)
        context = cache[table[seen // PAGE_SIZE], seen % PAGE_SIZE].float()
        keys, values = context.repeat_interleave(layer.heads // layer.kv_heads, dim=2).unbind(1)
        scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) * layer.scale
        if layer.soft_cap:
            scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
        distance = positions[:, None] - seen
        scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, len(positions), 1)], dim=-1)
        out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(seen)], values)
    return out.flatten(1)


def delta_rule(x: Tensor, layer: DeltaNet, state: Tensor, batch: Batch) -> Tensor:
    taps, channels = layer.convolution.shape
    inputs, strengths, decays = x.float().split([channels, layer.value_heads, layer.value_heads], dim=1)
    strengths = strengths.sigmoid()
    decays = torch.exp(-layer.decay_rate * functional.softplus(decays + layer.decay_bias))
    out = inputs.new_zeros(len(x), layer.value_heads, layer.value_size)
    key_columns = layer.key_heads * layer.key_size

    for rows, positions, table in sequences(batch, layer.group):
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
