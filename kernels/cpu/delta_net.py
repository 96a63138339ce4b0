"""Gated DeltaNet. A task takes the sequences that start among its rows, whole and token by token."""

import math

from tailrace.kernels.cpu.functions import sigmoid
from tailrace.kernels.cpu.native import Address, Floats, Ints, Native, floats_at, inlined
from tailrace.kernels.cpu.rowwise import sum_of_squares
from tailrace.kernels.cpu.vector import LANES, fma, load, load_some, splat, store, store_some, total
from tailrace.kernels.interface import PAGE_SIZE

TASK_CHANNELS = 256


@inlined
def state_at(state: Floats, stride: int, table: Ints, position: int) -> Floats:
    return state + table[position // PAGE_SIZE] * stride


@Native
def convolve(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    x: Floats,
    x_stride: int,
    kernel: Floats,
    taps: int,
    channels: int,
    out: Floats,
    state: Floats,
    state_stride: int,
    positions: Ints,
    sequences: Ints,
    starts: Ints,
    tables: Ints,
    tables_stride: int,
) -> None:
    past, low = floats_at(scratch), column * TASK_CHANNELS  # past: [taps, TASK_CHANNELS]
    width = min(TASK_CHANNELS, channels - low)
    for start in range(first, end):
        sequence = sequences[start]
        if sequence < 0 or starts[sequence] != start:
            continue
        stop, table = starts[sequence + 1], tables + sequence * tables_stride
        saved = state_at(state, state_stride, table, max(positions[start] - 1, 0)) + low
        for tap in range(taps - 1):
            for i in range(0, width, LANES):
                count = width - i if positions[start] else 0
                store(past + tap * TASK_CHANNELS + i, load_some(saved + tap * channels + i, count))
        for row in range(start, stop):
            for i in range(0, width, LANES):
                store(
                    past + (taps - 1) * TASK_CHANNELS + i, load_some(x + row * x_stride + low + i, width - i)
                )
                mixed = splat(0.0)
                for tap in range(taps):
                    value = load(past + tap * TASK_CHANNELS + i)
                    mixed = fma(value, load_some(kernel + tap * channels + low + i, width - i), mixed)
                    if tap:
                        store(past + (tap - 1) * TASK_CHANNELS + i, value)
                store_some(out + row * channels + low + i, mixed * sigmoid(mixed), width - i)
        saved = state_at(state, state_stride, table, positions[stop - 1]) + low
        for tap in range(taps - 1):
            for i in range(0, width, LANES):
                store_some(saved + tap * channels + i, load(past + tap * TASK_CHANNELS + i), width - i)


@Native
def recur(
    first: int,
    end: int,
    head: int,
    scratch: Address,
    mixed: Floats,
    mixed_stride: int,
    gates: Floats,  # write strengths, then decays
    gates_stride: int,
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
    decay_rate: Floats,
    decay_bias: Floats,
    out: Floats,
    out_stride: int,
    state: Floats,  # a head's matrix lies in strips of LANES values: [strips, key_size, LANES or fewer]
    state_stride: int,
    positions: Ints,
    sequences: Ints,
    starts: Ints,
    tables: Ints,
    tables_stride: int,
) -> None:
    key_head, size = head // (value_heads // key_heads), key_size * value_size
    for start in range(first, end):
        sequence = sequences[start]
        if sequence < 0 or starts[sequence] != start:
            continue
        stop, table = starts[sequence + 1], tables + sequence * tables_stride
        source = state_at(state, state_stride, table, max(positions[start] - 1, 0)) + head * size
        memory = state_at(state, state_stride, table, positions[stop - 1]) + head * size
        if positions[start] == 0:
            for i in range(size):
                memory[i] = 0.0
            source = memory
        for row in range(start, stop):
            query = mixed + row * mixed_stride + key_head * key_size
            key = query + key_heads * key_size
            value = mixed + row * mixed_stride + 2 * key_heads * key_size + head * value_size
            query_scale = 1 / math.sqrt((sum_of_squares(query, key_size, 0.0) + 1e-6) * key_size)
            key_scale = 1 / math.sqrt(sum_of_squares(key, key_size, 0.0) + 1e-6)
            products = splat(0.0)
            for i in range(0, key_size, LANES):
                products = fma(load_some(query + i, key_size - i), load_some(key + i, key_size - i), products)
            overlap, own = splat(total(products)), gates + row * gates_stride + head
            strength = sigmoid(splat(own[0])) * key_scale
            rate = own[value_heads] + decay_bias[head]
            decay = splat(math.exp(-decay_rate[head] * (rate if rate > 20 else math.log1p(math.exp(rate)))))

            for low in range(0, value_size, LANES):
                width = min(LANES, value_size - low)
                before, after = source + low * key_size, memory + low * key_size
                recalled, answer = splat(0.0), splat(0.0)
                for i in range(key_size):
                    line = load_some(before + i * width, width)
                    recalled, answer = fma(line, key[i], recalled), fma(line, query[i], answer)
                surprise = (load_some(value + low, width) - recalled * decay * key_scale) * strength
                for i in range(key_size):
                    line = fma(surprise, key[i], load_some(before + i * width, width) * decay)
                    store_some(after + i * width, line, width)
                answer = fma(surprise, overlap, answer * decay) * query_scale
                store_some(out + row * out_stride + head * value_size + low, answer, width)
            source = memory
