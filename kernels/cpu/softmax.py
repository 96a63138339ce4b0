"""Turns a row of attention scores into weights, a block at a time, with a running peak and mass."""

import numpy as np

from tailrace.kernels.cpu.formats import store_slot
from tailrace.kernels.cpu.functions import LOG2_E, exp2, tanh
from tailrace.kernels.cpu.native import Address, Floats, inlined
from tailrace.kernels.cpu.vector import (
    LANES,
    first_lanes,
    fma,
    largest,
    load,
    maximum,
    splat,
    store,
    store_some,
    total,
    where,
)
from tailrace.kernels.interface import PAGE_SIZE

NO_PEAK = -1e30  # finite, so that subtracting it from a masked score is not NaN
HEADROOM = 32.0  # a peak may lag this many powers of two, which spares most blocks the search for it
# A row's state is a vector of its peak score, a vector of partial masses, and its weighted sum of values.
PEAK, MASS, SUMS = 0, LANES, 2 * LANES


@inlined
def start_softmax(state: Floats, state_size: int, sinks: Floats, head: int) -> None:
    for i in range(0, state_size, LANES):
        store(state + i, 0.0)
    store(state + PEAK, sinks[head] * LOG2_E if sinks else NO_PEAK)
    if sinks:
        state[MASS] = 1.0


@inlined
def cap_and_bias(
    scores: Floats, count: int, scale: float, cap: float, biases: Floats, reach: int, head: int, offset: int
) -> None:
    """Leaves scores in units of the cap, or else of the scale. The first key is `offset` past the query."""
    for i in range(0, count if cap else 0, LANES):
        store(scores + i, tanh(load(scores + i) * (scale / cap)))
    if not biases:
        return
    bias, unit = biases + (head * (2 * reach + 1) + reach), np.float32(1 / (cap if cap else scale))
    for i in range(0, count, LANES):
        low, high = offset + i, offset + i + LANES - 1
        if low >= reach or high <= -reach:
            store(scores + i, fma(bias[reach if low >= reach else -reach], unit, load(scores + i)))
        elif low >= -reach and high <= reach:
            store(scores + i, fma(load(bias + low), unit, load(scores + i)))
        else:
            for lane in range(LANES):
                scores[i + lane] += bias[min(max(low + lane, -reach), reach)] * unit


@inlined
def mask(scores: Floats, count: int, visible_from: int, visible_to: int) -> None:
    for i in range(0, min(visible_from, count), LANES):
        store(scores + i, where(first_lanes(visible_from - i), -np.inf, load(scores + i)))
    for i in range(max(visible_to, 0) & -LANES, count, LANES):
        store(scores + i, where(first_lanes(visible_to - i), load(scores + i), -np.inf))


@inlined
def raise_peak(scores: Floats, count: int, scale: float, state: Floats, state_size: int) -> None:
    left = right = splat(-np.inf)
    for i in range(0, count, PAGE_SIZE):
        left, right = maximum(left, load(scores + i)), maximum(right, load(scores + i + LANES))
    peaks, before = maximum(left, right) * scale, load(state + PEAK)
    if peaks > before:
        peak = splat(largest(peaks))
        shrink = exp2(before - peak)
        store(state + PEAK, peak)
        for i in range(MASS, state_size, LANES):
            store(state + i, load(state + i) * shrink)


@inlined
def try_weighing(
    scores: Floats, count: int, scale: float, state: Floats, operand: int, slot: Address, stride: int
) -> bool:
    """Fails, and leaves the state as it was, if a score is too far above the peak."""
    shift, mass, highest = 0.0 - load(state + PEAK), load(state + MASS), splat(0.0)
    for i in range(0, count, PAGE_SIZE):
        left, right = fma(load(scores + i), scale, shift), fma(load(scores + i + LANES), scale, shift)
        highest = maximum(maximum(left, right), highest)
        left, right = exp2(left), exp2(right)
        mass += left + right
        store_slot(operand, slot, left, right)
        slot += stride
    if highest > HEADROOM:
        return False
    store(state + MASS, mass)
    return True


@inlined
def weigh(
    scores: Floats,
    count: int,
    scale: float,
    state: Floats,
    size: int,
    operand: int,
    slot: Address,
    stride: int,
) -> None:
    if not try_weighing(scores, count, scale, state, operand, slot, stride):
        raise_peak(scores, count, scale, state, size)
        try_weighing(scores, count, scale, state, operand, slot, stride)


@inlined
def finish_softmax(state: Floats, out: Floats, size: int) -> None:
    inverse = 1.0 / splat(total(load(state + MASS)))
    for i in range(0, size, LANES):
        store_some(out + i, load(state + SUMS + i) * inverse, size - i)
