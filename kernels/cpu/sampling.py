"""Sampling and scoring without a sort: filters are thresholds, found by bisection among few candidates."""

import math
from typing import Any

import numpy as np

from tailrace.kernels.cpu.functions import exp, log
from tailrace.kernels.cpu.native import (
    F32,
    I32,
    I64,
    Address,
    Floats,
    Ints,
    Longs,
    Native,
    floats_at,
    inlined,
    ints_at,
    primitive,
)
from tailrace.kernels.cpu.vector import (
    FLOATS,
    INTS,
    LANES,
    Vector,
    broadcast,
    constant,
    first_lanes,
    largest,
    load,
    load_some,
    lowest_lane,
    maximum,
    splat,
    store,
    total,
    where,
)
from tailrace.kernels.interface.noise import DROPPED_BITS, MIX_FIRST, MIX_SECOND, UNIFORM_STEP

BUNDLE = 16  # vectors whose largest lanes stand in for them in the search for the top k
NOISE_RANGE = 20.0  # the largest noise less the smallest: a token further behind can never win
INFINITY_BITS = 0x7F800000


def padded(width: int) -> int:
    return (width // (BUNDLE * LANES) + 2) * BUNDLE * LANES


@primitive
def uniform(builder: Any, ids: Ints, key: int) -> Vector:
    def mix(bits: Any) -> Any:
        for shift, factor in ((16, MIX_FIRST), (13, MIX_SECOND), (16, 1)):
            bits = builder.xor(bits, builder.lshr(bits, constant(INTS, shift)))
            bits = builder.mul(bits, constant(INTS, factor))
        return bits

    low, high = (broadcast(builder, builder.trunc(builder.lshr(key, I64(at)), I32)) for at in (0, 32))
    bits = builder.load(builder.bitcast(ids, INTS.as_pointer()), align=4)
    bits = builder.lshr(mix(builder.xor(mix(builder.add(bits, low)), high)), constant(INTS, DROPPED_BITS))
    centred = builder.fadd(builder.sitofp(bits, FLOATS), constant(FLOATS, 0.5))
    return builder.fmul(centred, constant(FLOATS, UNIFORM_STEP))


@primitive
def float_with_bits(builder: Any, bits: int) -> float:
    return builder.bitcast(builder.trunc(bits, I32), F32)


@inlined
def load_logits(logits: Floats, start: int, width: int) -> Vector:
    return where(first_lanes(width - start), load_some(logits + start, width - start), -np.inf)


@inlined
def reach(values: Floats, weights: Floats, count: int, peak: float, goal: float) -> float:
    """The least gap below the peak that takes in `goal` of weight, or of values if weights is null."""
    low, high = 0, INFINITY_BITS  # floats that are not negative are ordered as their bits are
    while low < high:
        middle = (low + high) // 2
        gap, mass = float_with_bits(middle), splat(0.0)
        for i in range(0, count, LANES):
            mass += where(peak - load(values + i) <= gap, load(weights + i) if weights else splat(1.0), 0.0)
        low, high = (low, middle) if total(mass) >= goal else (middle + 1, high)
    return float_with_bits(low)


@inlined
def keep(values: Floats, ids: Ints, count: int, peak: float, gap: float, first_time: bool) -> int:
    """Moves the values within `gap` of the peak to the front, and returns their number."""
    kept = 0
    for i in range(0, count, LANES):
        lanes = peak - load(values + i) <= gap
        while lanes:
            index = i + lowest_lane(lanes)
            values[kept], ids[kept] = values[index], index if first_time else ids[index]
            kept += 1
            lanes &= lanes - 1
    store(values + kept, -np.inf)
    return kept


@inlined
def weigh(values: Floats, weights: Floats, count: int, peak: float, temperature: float) -> float:
    mass = splat(0.0)
    for i in range(0, count, LANES):
        weight = exp((load(values + i) - peak) / temperature)
        store(weights + i, weight)
        mass += weight
    return total(mass)


@Native
def sample(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    room: int,
    logits: Floats,
    logits_stride: int,
    width: int,
    temperature: Floats,
    top_k: Ints,
    top_p: Floats,
    min_p: Floats,
    keys: Longs,
    limits: Ints,
    allowed: Ints,
    allowed_stride: int,
    out: Ints,
) -> None:
    values, ids, spare = floats_at(scratch), ints_at(scratch + 4 * room), floats_at(scratch + 8 * room)
    for row in range(first, end):
        count, bundles, peaks = min(width, limits[row]), 0, splat(-np.inf)
        for start in range(0, count, BUNDLE * LANES):
            best = splat(-np.inf)
            for i in range(start, min(start + BUNDLE * LANES, count), LANES):
                value = load_logits(logits + row * logits_stride, i, count)
                if allowed:
                    value = where(allowed[row * allowed_stride + i // 32] >> i % 32, value, -np.inf)
                store(values + i, value)
                best = maximum(value, best)
            store(spare + bundles, best)
            bundles, peaks = bundles + LANES, maximum(best, peaks)
        peak, heat, k, p = largest(peaks), temperature[row], top_k[row], top_p[row]
        if heat == 0:
            out[row] = ids[0] if keep(values, ids, count, peak, 0.0, True) else 0
            continue

        # Tokens beyond the noise's range hold under a thousandth of the mass, but top-p counts them.
        gap = min(heat * NOISE_RANGE, 3e38)
        mass = 0.0
        if 0 < k < count:
            gap = min(reach(spare, floats_at(0), bundles, peak, k), 3e38)
        elif p < 1:
            mass = weigh(values, spare, count, peak, heat)
            gap = min(gap, heat * math.log(count / ((1 - p) * mass)))
        filtered = 0 < k < count
        count = keep(values, ids, count, peak, gap, True)
        if filtered:
            count = keep(
                values, ids, count, peak, min(reach(values, floats_at(0), count, peak, k), 3e38), False
            )
        gap = 3e38
        if p < 1:
            left = weigh(values, spare, count, peak, heat)
            gap = min(gap, reach(values, spare, count, peak, p * (left if filtered else mass)))
        if min_p[row] > 0:
            gap = min(gap, -heat * math.log(min_p[row]))

        token, record = 0, -np.inf
        for i in range(0, count, LANES):
            behind = peak - load(values + i)
            noisy = 0.0 - log(0.0 - log(uniform(ids + i, keys[row]))) - behind / heat
            noisy = where(behind <= gap, noisy, -np.inf)
            if noisy > record:
                record = largest(noisy)
                token = ids[i + lowest_lane(noisy >= record)]
        out[row] = token


@inlined
def rank_top(values: Floats, count: int, top: int, ids: Ints, best: Floats) -> None:
    """The largest values in order, the lower id first in a tie."""
    filled = 0
    for start in range(0, count if top else 0, LANES):
        if filled == top and not load_logits(values, start, count) > best[top - 1]:
            continue
        for index in range(start, min(start + LANES, count)):
            if filled == top and not values[index] > best[top - 1]:
                continue
            filled = min(filled + 1, top)
            place = filled - 1
            while place > 0 and best[place - 1] < values[index]:
                best[place], ids[place] = best[place - 1], ids[place - 1]
                place -= 1
            best[place], ids[place] = values[index], index


@Native
def score(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    logits: Floats,
    logits_stride: int,
    width: int,
    tokens: Ints,
    top: int,
    chosen: Floats,
    top_ids: Ints,
    top_logprobs: Floats,
) -> None:
    for row in range(first, end):
        own, best, peaks, mass = (
            logits + row * logits_stride,
            top_logprobs + row * top,
            splat(-np.inf),
            splat(0.0),
        )
        for i in range(0, width, LANES):
            peaks = maximum(load_logits(own, i, width), peaks)
        peak = largest(peaks)
        for i in range(0, width, LANES):
            mass += exp(load_logits(own, i, width) - peak)
        log_mass = math.log(total(mass))
        chosen[row] = own[tokens[row]] - peak - log_mass
        rank_top(own, width, top, top_ids + row * top, best)
        for rank in range(top):
            best[rank] = best[rank] - peak - log_mass
