"""Sampling and scoring without a sort.

A first kernel spreads over the whole GPU and sums up each run of 32 logits. A second, with one program per
row, works from those summaries and goes back only to the few runs that can still matter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import SamplingBatch, Scores, noise
from tailrace.kernels.triton.gpu import Gpu, await_inputs

RUN = tl.constexpr(32)  # one word of the mask of allowed tokens
HUGE = tl.constexpr(1e37)
MIX_FIRST, MIX_SECOND = tl.constexpr(noise.MIX_FIRST), tl.constexpr(noise.MIX_SECOND)
DROPPED_BITS, UNIFORM_STEP = tl.constexpr(noise.DROPPED_BITS), tl.constexpr(noise.UNIFORM_STEP)

# A row's summaries, each [runs]: the largest logit, and relative to it the softmax mass and the best draw.
PEAK, MASS, DRAW, DRAWN, FIELDS = map(tl.constexpr, range(5))

VARYING = ["logits", "stride", "temperatures", "keys", "limits", "allowed", "words"]


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 16) * MIX_FIRST
    bits = (bits ^ bits >> 13) * MIX_SECOND
    return bits ^ bits >> 16


@triton.jit
def gumbel_noise(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = mix(mix(token.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    return -tl.log(-tl.log(((bits >> DROPPED_BITS).to(tl.float32) + 0.5) * UNIFORM_STEP))


@triton.jit
def load_logits(logits: tl.tensor, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Finite where `live`, even for NaN, and minus infinity elsewhere."""
    values = tl.load(logits + token, live, 0.0)
    return tl.where(live, tl.where(values > -HUGE, tl.minimum(values, HUGE), -HUGE), float("-inf"))


@triton.jit
def is_allowed(
    allowed: tl.tensor, words: int, row: tl.tensor, token: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """A mask of no words allows all, which spares a second variant of each kernel."""
    word = tl.load(allowed + row * words + token // RUN, live & (token // RUN < words), -1)
    return live & (word >> token % RUN & 1 != 0)


@triton.jit(do_not_specialize=VARYING)
def summary_kernel(
    summaries: tl.tensor, logits: tl.tensor, stride: int,
    temperatures: tl.tensor, keys: tl.tensor, limits: tl.tensor, allowed: tl.tensor, words: int,
    VOCABULARY: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Scoring passes no sampling parameters, and gets only peaks and masses."""
    if DEPENDENT:
        await_inputs()
    row = tl.program_id(0).to(tl.int64)
    run = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
    live = token < VOCABULARY
    if keys is not None:
        live = is_allowed(allowed, words, row, token, live & (token < tl.load(limits + row)))
    values = load_logits(logits + row * stride, token, live)
    peak = tl.max(values, 1)
    values -= tl.maximum(peak, -HUGE)[:, None]
    summaries += row * (FIELDS * RUNS) + run
    if keys is not None:
        temperature = tl.load(temperatures + row)
        draws = values
        if temperature > 0:
            values /= tl.maximum(temperature, 1e-30)
            draws = values + gumbel_noise(tl.load(keys + row), token)
        draw, drawn = tl.max(draws, 1, return_indices=True)
        tl.store(summaries + DRAW * RUNS, draw, run < RUNS)
        tl.store(summaries + DRAWN * RUNS, drawn.to(tl.float32), run < RUNS)
    tl.store(summaries + PEAK * RUNS, peak, run < RUNS)
    tl.store(summaries + MASS * RUNS, tl.sum(tl.exp(values), 1), run < RUNS)


@triton.jit
def find_floor(
    values: tl.tensor, count: int, low: tl.tensor, high: tl.tensor, goal: tl.tensor,
    BY_MASS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The largest value that, with all above it, reaches `goal` in number or in mass; at least `low`.

    A bisection whose ends move on to actual values, so that it takes about log2(count) rounds.
    """
    pivot = low
    high = tl.cast(high, tl.float32)
    while low < high:
        weight = tl.full((BLOCK,), 0.0, tl.float32)
        above = tl.full((BLOCK,), float("inf"), tl.float32)
        below = -above
        for first in range(0, count, BLOCK):
            index = first + tl.arange(0, BLOCK)
            x = tl.load(values + index, index < count, float("-inf"))
            weight += tl.where(x > pivot, tl.exp(x) if BY_MASS else 1.0, 0.0)
            above = tl.where(x > pivot, tl.minimum(above, x), above)
            below = tl.where(x > pivot, below, tl.maximum(below, x))
        if tl.sum(weight) >= goal:
            low = tl.min(above)
        else:
            high = tl.max(below)
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where((pivot > low) & (pivot < high), pivot, low)
    return low


@triton.jit(do_not_specialize=[*VARYING, "top_ks", "top_ps", "min_ps"])
def sample_kernel(
    out: tl.tensor, summaries: tl.tensor, kept_runs: tl.tensor, kept: tl.tensor,
    logits: tl.tensor, stride: int,
    temperatures: tl.tensor, keys: tl.tensor, limits: tl.tensor, allowed: tl.tensor, words: int,
    top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor,
    VOCABULARY: tl.constexpr, RUNS: tl.constexpr, LANES: tl.constexpr,
    BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    row, run = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    summaries += row * (FIELDS * RUNS)
    logits += row * stride
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    divisor = tl.where(temperature > 0, tl.maximum(temperature, 1e-30), 1.0)
    peaks = tl.load(summaries + PEAK * RUNS + run, run < RUNS, float("-inf"))
    top = tl.maximum(tl.max(peaks), -HUGE)
    offsets = (peaks - top) / divisor
    best_run = tl.argmax(offsets + tl.load(summaries + DRAW * RUNS + run, run < RUNS, 0.0), 0)
    winner = best_run * RUN + tl.load(summaries + DRAWN * RUNS + best_run).to(tl.int32)

    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        # Either this winner passes the filters, or all that pass lie above it. So only the runs that reach
        # it matter, or those that reach the k-th peak, which hold all of the top k.
        bound = load_logits(logits, winner, winner < VOCABULARY)
        drawn = (bound - top) / divisor
        mass = tl.sum(tl.load(summaries + MASS * RUNS + run, run < RUNS, 0.0) * tl.exp(offsets))
        floor = tl.full((), float("-inf"), tl.float32)
        if top_k > 0:
            bound = find_floor(summaries + PEAK * RUNS, RUNS, floor, top, top_k, False, BLOCK)
        reaches = (peaks >= bound) & (run < RUNS)
        kept_runs += row * RUNS
        kept += row * (RUNS * RUN)
        tl.store(kept_runs + tl.cumsum(reaches.to(tl.int32), 0) - 1, run, reaches)
        count, limit = tl.sum(reaches.to(tl.int32)) * RUN, tl.minimum(tl.load(limits + row), VOCABULARY)
        tl.debug_barrier()  # threads read what others wrote
        for first in range(0, count, BLOCK):
            index = first + tl.arange(0, BLOCK)
            token = tl.load(kept_runs + index // RUN, index < count, 0) * RUN + index % RUN
            live = is_allowed(allowed, words, row, token, (index < count) & (token < limit))
            tl.store(kept + index, (load_logits(logits, token, live) - top) / divisor, index < count)
        tl.debug_barrier()

        if top_k > 0:
            floor = find_floor(kept, count, (bound - top) / divisor, 0.0, top_k, False, BLOCK)
            mass = 0.0
            for first in range(0, count, BLOCK):
                index = first + tl.arange(0, BLOCK)
                x = tl.load(kept + index, index < count, float("-inf"))
                mass += tl.sum(tl.where(x >= floor, tl.exp(x), 0.0))
        floor = tl.maximum(floor, drawn)
        if min_p > 0:
            floor = tl.maximum(floor, tl.log(min_p))
        if top_p < 1:
            floor = find_floor(kept, count, floor, 0.0, top_p * mass, True, BLOCK)

        best = tl.full((), float("-inf"), tl.float32)
        for first in range(0, tl.where(floor > drawn, count, 0), BLOCK):
            index = first + tl.arange(0, BLOCK)
            token = tl.load(kept_runs + index // RUN, index < count, 0) * RUN + index % RUN
            x = tl.load(kept + index, index < count, float("-inf"))
            draws = tl.where(x >= floor, x + gumbel_noise(tl.load(keys + row), token), float("-inf"))
            draw = tl.max(draws)
            if draw > best:
                best = draw
                winner = tl.min(tl.where(draws == draw, token, VOCABULARY))
    tl.store(out + row, winner)


@triton.jit(do_not_specialize=["logits", "stride", "tokens", "top"])
def score_kernel(
    chosen: tl.tensor, top_ids: tl.tensor, top_logprobs: tl.tensor, summaries: tl.tensor,
    logits: tl.tensor, stride: int, tokens: tl.tensor, top: int,
    VOCABULARY: tl.constexpr, RUNS: tl.constexpr, LANES: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    row, run = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    summaries += row * (FIELDS * RUNS) + run
    logits += row * stride
    peaks = tl.load(summaries + PEAK * RUNS, run < RUNS, float("-inf"))
    largest = tl.max(peaks)
    log_mass = tl.log(tl.sum(tl.load(summaries + MASS * RUNS, run < RUNS, 0.0) * tl.exp(peaks - largest)))
    tl.store(chosen + row, tl.load(logits + tl.load(tokens + row)) - largest - log_mass)
    last_peak = tl.full((), float("inf"), tl.float32)
    last = -1
    for rank in range(top):
        # Take the highest peak, and lower it to the next logit of its run.
        peak, best_run = tl.max(peaks, 0, return_indices=True)
        token = best_run * RUN + tl.arange(0, RUN)
        x = load_logits(logits, token, token < VOCABULARY)
        untaken = token > tl.where(peak < last_peak, -1, last)
        last = tl.min(tl.where((x == peak) & untaken, token, VOCABULARY - 1))
        last_peak = peak
        rest = tl.where((x < peak) | ((x == peak) & (token > last)), x, float("-inf"))
        peaks = tl.where(run == best_run, tl.max(rest), peaks)
        tl.store(top_ids + row * top + rank, last)
        tl.store(top_logprobs + row * top + rank, tl.load(logits + last) - largest - log_mass)


def summarize(gpu: Gpu, logits: Tensor, *sampling: Tensor | int | None) -> tuple[Tensor, dict[str, int]]:
    """The summaries, and the constants of a kernel that reads them."""
    rows, vocabulary = logits.shape
    runs = triton.cdiv(vocabulary, RUN.value)
    summaries = logits.new_empty(rows, FIELDS.value, runs)
    lanes = triton.next_power_of_2(runs)
    block = min(gpu.runs_per_program(RUN.value), lanes)
    gpu.launch(
        summary_kernel, (rows, triton.cdiv(runs, block)), summaries, logits, logits.stride(0), *sampling,
        VOCABULARY=vocabulary, RUNS=runs, BLOCK=block,
    )  # fmt: skip
    return summaries, {"VOCABULARY": vocabulary, "RUNS": runs, "LANES": lanes, "num_warps": 8}


def sample(gpu: Gpu, logits: Tensor, batch: SamplingBatch) -> Tensor:
    mask = (
        (batch.limits, 0) if batch.allowed is None else (batch.allowed.contiguous(), batch.allowed.shape[1])
    )
    sampling = batch.temperature, batch.keys, batch.limits, *mask
    summaries, shape = summarize(gpu, logits, *sampling)
    rows, runs = len(logits), shape["RUNS"]
    tokens = logits.new_empty(rows, dtype=torch.int32)
    kept_runs, kept = tokens.new_empty(rows, runs), logits.new_empty(rows, runs * RUN.value)
    gpu.launch(
        sample_kernel, (rows,), tokens, summaries, kept_runs, kept,
        logits, logits.stride(0), *sampling, batch.top_k, batch.top_p, batch.min_p,
        **shape, BLOCK=min(shape["LANES"] * RUN.value, 2048),
    )  # fmt: skip
    return tokens


def score(gpu: Gpu, logits: Tensor, tokens: Tensor, top: int) -> Scores:
    rows, top = len(logits), min(top, logits.shape[1])
    summaries, shape = summarize(gpu, logits, None, None, None, None, 0)
    scores = Scores(logits.new_empty(rows), tokens.new_empty(rows, top), logits.new_empty(rows, top))
    gpu.launch(score_kernel, (rows,), *scores, summaries, logits, logits.stride(0), tokens, top, **shape)
    return scores
