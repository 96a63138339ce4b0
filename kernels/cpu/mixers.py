"""The operations that look across tokens, as stages of a program."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.cpu import attention, delta_net, text_attention
from tailrace.kernels.cpu.cache import store_rows, touch_pages
from tailrace.kernels.cpu.formats import BFLOAT16, DEPTH, FLOAT_FORMATS, STORAGE
from tailrace.kernels.cpu.launcher import Launcher
from tailrace.kernels.cpu.linear import tiles
from tailrace.kernels.cpu.program import Grid, Program
from tailrace.kernels.interface import PAGE_SIZE, Attention, Batch, DeltaNet

EVERYTHING = 1 << 30


class CacheWrite(NamedTuple):
    batch: Batch
    cache: Tensor
    group: int


def padded_size(layer: Attention) -> int:
    return layer.head_size + -layer.head_size % DEPTH


def row_arguments(batch: Batch) -> dict[str, Any]:
    return {
        "positions": batch.positions,
        "rotary_rows": batch.rotary_rows,
        "sequences": batch.sequences,
        "starts": batch.starts,
    }


def layer_arguments(layer: Attention) -> dict[str, Any]:
    norms = layer.query_norm, layer.key_norm, layer.value_norm
    query_norm, key_norm, value_norm = (norm and norm.weight for norm in norms)
    return {
        "group": layer.heads // layer.kv_heads,
        "size": layer.head_size,
        "padded": padded_size(layer),
        "query_norm": query_norm,
        "key_norm": key_norm,
        "value_norm": value_norm,
        "eps": torch.tensor([norm.eps if norm else 0.0 for norm in norms], dtype=torch.float32),
        "rotary": layer.rotary,
        "half": 0 if layer.rotary is None else layer.rotary.shape[1] // 2,
        "scale": layer.scale,
        "cap": layer.soft_cap,
        "window": layer.window or EVERYTHING,
        "sinks": layer.sinks,
        "biases": layer.position_bias,
        "reach": 0 if layer.position_bias is None else layer.position_bias.shape[1] // 2,
    }


def paged_arguments(layer: Attention, cache: Tensor, batch: Batch) -> dict[str, Any]:
    return {
        "cache": cache.view(torch.uint8),
        "panel_bytes": padded_size(layer) * PAGE_SIZE * cache.itemsize,
        "tables": batch.page_tables[layer.group],
        **layer_arguments(layer),
        **row_arguments(batch),
    }


def touch_pages_first(program: Program, stores: list[CacheWrite]) -> None:
    batch = stores[0].batch
    layers = torch.tensor([(cache.data_ptr(), cache[0].nbytes, group) for _, cache, group in stores])
    tables = {"page_tables": batch.page_tables, "sequence_stride": batch.page_tables.stride(1)}
    arguments = {"layers": layers, **tables, **row_arguments(batch)}
    program.add(touch_pages, Grid(EVERYTHING, columns=len(layers)), arguments, at_start=True)


def store(launcher: Launcher, kv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> None:
    keys, values = kv.chunk(2, dim=1)
    launcher.launch(
        store_rows,
        Grid(PAGE_SIZE, columns=layer.kv_heads),
        len(kv),
        4 * padded_size(layer),
        keys=keys,
        values=values,
        storage=STORAGE[FLOAT_FORMATS[cache.dtype].name],
        **paged_arguments(layer, cache, batch),
    )


def attend_pages(
    launcher: Launcher, queries: Tensor, layer: Attention, cache: Tensor, batch: Batch
) -> Tensor:
    form, group = FLOAT_FORMATS[cache.dtype], layer.heads // layer.kv_heads
    out = launcher.empty(len(queries), layer.heads * layer.head_size)
    tokens = max(attention.TASK_ROWS // group, 1)
    launcher.launch(
        attention.attend,
        Grid(tokens, blocks=math.ceil(4 * launcher.team.threads / layer.kv_heads), columns=layer.kv_heads),
        len(queries),
        attention.scratch_bytes(tokens * group, padded_size(layer)),
        operand=form.operand,
        slot_bytes=form.slot_bytes,
        queries=queries,
        source_lengths=batch.source_lengths if layer.mask == "cross" else None,
        out=out,
        **tiles(form),
        **paged_arguments(layer, cache, batch),
    )
    return out


def attend_texts(
    launcher: Launcher, qkv: Tensor, layer: Attention, batch: Batch, dtype: torch.dtype
) -> Tensor:
    """Nothing is kept, so keys and values are narrowed only where that makes their products faster."""
    form = FLOAT_FORMATS[dtype if FLOAT_FORMATS[dtype].operand == BFLOAT16 else torch.float32]
    out = launcher.empty(len(qkv), layer.heads * layer.head_size)
    keys, values = qkv[:, out.shape[1] :].chunk(2, dim=1)
    launcher.launch(
        text_attention.attend,
        Grid(text_attention.PIECE, columns=layer.kv_heads),
        len(qkv),
        text_attention.scratch_bytes(batch.longest_query, padded_size(layer)),
        operand=form.operand,
        slot_bytes=form.slot_bytes,
        queries=qkv,
        keys=keys,
        values=values,
        causal=layer.mask == "causal",
        out=out,
        **tiles(form),
        **layer_arguments(layer),
        **row_arguments(batch),
    )
    return out


def delta_rule(launcher: Launcher, x: Tensor, layer: DeltaNet, state: Tensor, batch: Batch) -> Tensor:
    rows, (taps, channels) = len(x), layer.convolution.shape
    addressing = {"tables": batch.page_tables[layer.group], **row_arguments(batch)}
    mixed, out = launcher.empty(rows, channels), launcher.empty(rows, layer.value_heads * layer.value_size)
    launcher.launch(
        delta_net.convolve,
        Grid(32, columns=math.ceil(channels / delta_net.TASK_CHANNELS)),
        rows,
        4 * taps * delta_net.TASK_CHANNELS,
        x=x,
        kernel=layer.convolution,
        taps=taps,
        channels=channels,
        out=mixed,
        state=state,
        **addressing,
    )
    launcher.launch(
        delta_net.recur,
        Grid(32, columns=layer.value_heads),
        rows,
        mixed=mixed,
        gates=x[:, channels:],
        key_heads=layer.key_heads,
        value_heads=layer.value_heads,
        key_size=layer.key_size,
        value_size=layer.value_size,
        decay_rate=layer.decay_rate,
        decay_bias=layer.decay_bias,
        out=out,
        state=state[:, (taps - 1) * channels :],
        **addressing,
    )
    return out
