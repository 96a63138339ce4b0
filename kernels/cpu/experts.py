"""Routing for a mixture of experts. The products themselves are ordinary matmul tasks."""

import math

from tailrace.kernels.cpu.native import Address, Floats, Ints, Native, ints_at
from tailrace.kernels.cpu.rowwise import blend
from tailrace.kernels.cpu.sampling import rank_top


@Native
def route(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    logits: Floats,
    logits_stride: int,
    count: int,
    top_k: int,
    renormalize: int,
    scales: Floats,
    chosen: Ints,  # [rows, top_k]
    weights: Floats,
) -> None:
    for row in range(first, end):
        own, ids, shares = logits + row * logits_stride, chosen + row * top_k, weights + row * top_k
        rank_top(own, count, top_k, ids, shares)
        peak, mass = shares[0], 0.0
        for i in range(top_k if renormalize else count):
            mass += math.exp((shares[i] if renormalize else own[i]) - peak)
        for rank in range(top_k):
            shares[rank] = math.exp(shares[rank] - peak) / mass * (scales[ids[rank]] if scales else 1.0)


@Native
def sort_by_expert(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    chosen: Ints,
    count: int,
    top_k: int,
    groups: Ints,  # [count, 3]: expert, first slot, end slot; those in use come first
    sources: Ints,  # each slot's row
    places: Ints,  # [rows, top_k]: each choice's slot
) -> None:
    cursors = ints_at(scratch)
    for expert in range(count):
        cursors[expert] = groups[3 * expert + 1] = groups[3 * expert + 2] = 0
    for choice in range(end * top_k):
        cursors[chosen[choice]] += 1
    slot = 0
    for expert in range(count):
        size, cursors[expert] = cursors[expert], slot
        if size:
            groups[0], groups[1], groups[2] = expert, slot, slot + size
            groups, slot = groups + 3, slot + size
    for choice in range(end * top_k):
        slot = cursors[chosen[choice]]
        cursors[chosen[choice]] += 1
        sources[slot], places[choice] = choice // top_k, slot


@Native
def combine(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    results: Floats,
    places: Ints,
    weights: Floats,
    top_k: int,
    out: Floats,
    width: int,
) -> None:
    for row in range(first, end):
        target = out + row * width
        for i in range(width):
            target[i] = 0.0
        for choice in range(row * top_k, (row + 1) * top_k):
            blend(target, 1.0, results + places[choice] * width, weights[choice], target, width)
