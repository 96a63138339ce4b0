"""A linear layer with low-rank adapters: the plain product, then one stage that adds to it and activates.

An adapter's weights are one stream of steps. A step is two vectors of 16 outputs, each of which meets one
32-bit word of activations: a float32, or two bfloat16 where the CPU has a dot for them. In `down` the two
vectors are the same 16 ranks for neighbouring words. In `up` they are the two halves of a panel, and each
covers only the ranks that it uses.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels import interface
from tailrace.kernels.cpu.formats import (
    BF16_DOT,
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT_FORMATS,
    PANEL,
    STORAGE,
    store_as,
    widen_bfloat16,
    widen_float16,
)
from tailrace.kernels.cpu.functions import ACTIVATIONS, IDENTITY
from tailrace.kernels.cpu.launcher import Launcher
from tailrace.kernels.cpu.linear import multiply
from tailrace.kernels.cpu.matmul import PREFETCH_DISTANCE, store_activated
from tailrace.kernels.cpu.memory import Arena
from tailrace.kernels.cpu.native import (
    F32,
    I32,
    I64,
    Address,
    Floats,
    Ints,
    Native,
    floats_at,
    inlined,
    primitive,
)
from tailrace.kernels.cpu.packing import PanelLinear, padded
from tailrace.kernels.cpu.tile import LINE, dot, prefetch
from tailrace.kernels.cpu.vector import (
    LANES,
    SHORTS,
    Vector,
    broadcast,
    ceiling_division,
    fma,
    load,
    load_some,
    splat,
)
from tailrace.kernels.interface import Linear
from tailrace.kernels.interface.lora import Lora, LowRank

ROWS = 4  # that share a pass over an adapter's weights
WORD = 4  # bytes


@dataclass(frozen=True)
class StreamedLora(Lora):
    steps: Tensor  # [steps, 2, LANES, values in a word]
    # int32 [1 + adapters, 2 + 3 * panels]: its first step, its vectors of ranks, and for each panel the
    # first word of each half and the number of steps. Row 0 stands for no adapter.
    plans: Tensor
    ranks: int  # the most that any has, in whole vectors


def lay_out(update: LowRank, gated: bool, per_word: int) -> tuple[Tensor, np.ndarray]:
    """Returns an adapter's steps, and its panels' part of the plan."""
    down = padded(padded(update.down, 2 * per_word).T, LANES).T
    down = down.unflatten(1, (-1, 2, per_word)).unflatten(0, (-1, LANES)).permute(0, 2, 3, 1, 4)
    words, up = len(down) * LANES // per_word, padded(update.up, LANES)
    if gated:
        up = torch.stack([padded(half.T, LANES).T.unflatten(0, (-1, LANES)) for half in up.chunk(2)], dim=1)
    else:
        up = padded(up.T, PANEL).T.unflatten(0, (-1, 2, LANES))
    up = up.unflatten(3, (words, per_word)).transpose(2, 3)  # [panels, 2, words, LANES, per_word]

    used, word = up.flatten(3).any(3).numpy(), np.arange(words)
    starts = np.where(used, word, words).min(2, initial=words)
    counts = (np.where(used, word + 1, 0).max(2, initial=0) - starts).max(1).clip(0)
    starts = np.minimum(starts, words - counts[:, None])
    panel, step = np.nonzero(word < counts[:, None])
    taken = up[panel[:, None], np.arange(2), starts[panel] + step[:, None]]
    return torch.cat([down.flatten(0, 1), taken]), np.column_stack([starts, counts]).flatten()


def pack_lora(updates: Sequence[LowRank], gated: bool, dtype: torch.dtype, arena: Arena) -> Lora:
    per_word = 2 if FLOAT_FORMATS[dtype].operand == BFLOAT16 else 1
    streams, panels = zip(*(lay_out(update, gated, per_word) for update in updates), strict=True)
    firsts = np.cumsum([0, *map(len, streams)])
    vectors = [ceil(len(update.down) / LANES) for update in updates]
    plans = torch.tensor(np.column_stack([firsts[:-1], vectors, np.stack(panels)]), dtype=torch.int32)
    steps = arena.zeros(int(firsts[-1]), 2, LANES, per_word, dtype=dtype).copy_(torch.cat(streams))
    return StreamedLora(steps, functional.pad(plans, (0, 0, 1, 0)), max(vectors) * LANES)


@primitive
def widen(builder: Any, weights: Address, storage: int) -> Vector:
    shorts = builder.load(builder.inttoptr(weights, SHORTS.as_pointer()), align=2)
    brain = builder.icmp_signed("==", storage, I64(BFLOAT16))
    return builder.select(brain, widen_bfloat16(builder, shorts), widen_float16(builder, shorts))


@primitive
def dot_pairs(builder: Any, sums: Vector, x: Address, weights: Address) -> Vector:
    if not BF16_DOT:
        return sums  # never run, but compiled
    word = broadcast(builder, builder.load(builder.inttoptr(x, I32.as_pointer())))
    pairs = load(builder, builder.inttoptr(weights, F32.as_pointer()))
    return dot(builder, FLOAT_FORMATS[torch.bfloat16], sums, pairs, word)


@inlined
def in_pairs(storage: int) -> bool:
    return BF16_DOT and storage == BFLOAT16


@inlined
def vector_bytes(storage: int) -> int:
    return LINE if storage == FLOAT32 or in_pairs(storage) else LINE // 2


@inlined
def add_product(sums: Vector, x: Address, weights: Address, storage: int) -> Vector:
    if in_pairs(storage):
        return dot_pairs(sums, x, weights)
    vector = load(floats_at(weights)) if storage == FLOAT32 else widen(weights, storage)
    return fma(splat(floats_at(x)[0]), vector, sums)


@inlined
def add_products(sums: Any, x: Address, stride: int, weights: Address, storage: int) -> Any:
    return (
        add_product(sums[0], x, weights, storage),
        add_product(sums[1], x + stride, weights, storage),
        add_product(sums[2], x + 2 * stride, weights, storage),
        add_product(sums[3], x + 3 * stride, weights, storage),
    )


@inlined
def run_steps(weights: Address, count: int, halves: Any, advance: int, stride: int, storage: int) -> Any:
    """The sums of ROWS rows, which lie `stride` apart. Each half has its own first word."""
    (left, right), zero, size = halves, splat(0.0), vector_bytes(storage)
    lefts = rights = (zero, zero, zero, zero)
    for _ in range(count):
        for line in range(0, 2 * size, LINE):
            prefetch(floats_at(weights + PREFETCH_DISTANCE + line))
        lefts = add_products(lefts, left, stride, weights, storage)
        rights = add_products(rights, right, stride, weights + size, storage)
        weights, left, right = weights + 2 * size, left + advance, right + advance
    return lefts, rights


@inlined
def sum_steps(weights: Address, count: int, halves: Any, advance: int, stride: int, storage: int) -> Any:
    """Compiles the loop once for each type."""
    if storage == BFLOAT16:
        return run_steps(weights, count, halves, advance, stride, BFLOAT16)
    if storage == FLOAT16:
        return run_steps(weights, count, halves, advance, stride, FLOAT16)
    return run_steps(weights, count, halves, advance, stride, FLOAT32)


@inlined
def adapter_of(row: int, adapters: Ints, named: Ints) -> int:
    return adapters[named[row] if named else row]


@inlined
def operand_for(storage: int) -> int:
    return BFLOAT16 if in_pairs(storage) else FLOAT32


@inlined
def store_rows(
    x: Floats, x_stride: int, rows: int, inputs: int, words: Address, stride: int, storage: int
) -> None:
    """Padded with zeros to ROWS rows of whole vectors."""
    for row in range(ROWS):
        source, length = x + row * x_stride, inputs if row < rows else 0
        for i in range(0, inputs, LANES):
            store_as(operand_for(storage), words + row * stride, i, load_some(source + i, length - i))


@inlined
def multiply_down(
    weights: Address, vectors: int, words: Address, inputs: int, ranks: Address, stride: int, storage: int
) -> Address:
    """Returns where the weights end."""
    count = ceiling_division(inputs, 4 if in_pairs(storage) else 2)
    for vector in range(vectors):
        even, odd = sum_steps(weights, count, (words, words + WORD), 2 * WORD, stride, storage)
        for row in range(ROWS):
            store_as(operand_for(storage), ranks + row * stride, vector * LANES, even[row] + odd[row])
        weights += count * 2 * vector_bytes(storage)
    return weights


@Native
def adapt(
    first: int,
    end: int,
    column: int,
    scratch: Address,  # ROWS rows of inputs, and then of ranks
    scratch_stride: int,
    x: Floats,
    x_stride: int,
    inputs: int,
    adapters: Ints,
    named: Ints,  # if not null, where in `adapters` each row's is
    steps: Address,
    storage: int,
    plans: Ints,
    plans_stride: int,
    products: Floats,
    products_stride: int,
    half: int,  # from a panel's first half to its second, in `products`
    activation: int,
    gated: int,
    limit: float,
    out: Floats,  # the products themselves, unless they are gated
    width: int,
) -> None:
    ranks, step_bytes = scratch + ROWS * scratch_stride, 2 * vector_bytes(storage)
    while first < end:
        adapter, rows = adapter_of(first, adapters, named), 1
        while rows < min(ROWS, end - first) and adapter_of(first + rows, adapters, named) == adapter:
            rows += 1
        plan = plans + adapter * plans_stride
        weights, vectors, panel = steps + plan[0] * step_bytes, plan[1], plan + 2
        if vectors:
            store_rows(x + first * x_stride, x_stride, rows, inputs, scratch, scratch_stride, storage)
            weights = multiply_down(weights, vectors, scratch, inputs, ranks, scratch_stride, storage)

        changes = vectors > 0 or activation != IDENTITY or gated != 0
        for start in range(0, width if changes else 0, LANES if gated else PANEL):
            halves = ranks + panel[0] * WORD, ranks + panel[1] * WORD
            lefts, rights = sum_steps(weights, panel[2], halves, WORD, scratch_stride, storage)
            weights, panel, room = weights + panel[2] * step_bytes, panel + 3, width - start
            source = products + first * products_stride + (2 * start if gated and half == LANES else start)
            for row in range(rows):
                left = load_some(source, room) + lefts[row]
                right = load_some(source + half, room if gated else room - LANES) + rights[row]
                store_activated(
                    out + (first + row) * width + start, room, left, right, activation, gated, limit
                )
                source = source + products_stride
        first += rows


def lora_linear(
    launcher: Launcher, x: Tensor, linear: Linear, lora: Lora, adapters: Tensor, named: Tensor | None
) -> Tensor:
    assert isinstance(linear, PanelLinear) and isinstance(lora, StreamedLora)
    activation, parts, half = linear.activation, linear.parts, LANES
    if parts[0].gated:  # its panels are kept whole, each with gates in one half
        parts = [parts[0]._replace(gated=False, outputs=parts[0].weights.shape[1] * PANEL)]
    elif activation.gated:
        half = linear.outputs
    outputs = sum(part.outputs for part in parts)
    plain = replace(linear, outputs=outputs, activation=interface.IDENTITY, parts=parts)
    products = multiply(launcher, x, plain, len(x))
    out = launcher.empty(len(x), linear.outputs) if activation.gated else products
    # An odd number of lines keeps the rows out of each other's cache sets.
    stride = (ceil(max(linear.inputs, lora.ranks) / LANES) | 1) * LINE
    launcher.launch(
        adapt,
        launcher.by_rows._replace(block_rows=32),
        len(x),
        2 * ROWS * stride,
        scratch_stride=stride,
        x=x,
        inputs=linear.inputs,
        adapters=adapters,
        named=named,
        steps=lora.steps,
        storage=STORAGE[FLOAT_FORMATS[lora.steps.dtype].name],
        plans=lora.plans,
        products=products,
        half=half,
        activation=ACTIVATIONS.index(activation.kind),
        gated=activation.gated,
        limit=activation.limit,
        out=out,
        width=linear.outputs,
    )
    return out
