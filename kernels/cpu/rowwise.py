"""The small operations, one row at a time."""

import numpy as np

from tailrace.kernels.cpu.formats import FLOAT32, PANEL, panel_index, read_short
from tailrace.kernels.cpu.functions import activate
from tailrace.kernels.cpu.native import Address, Floats, Ints, Native, floats_at, inlined, shorts_at
from tailrace.kernels.cpu.vector import (
    LANES,
    first_lanes,
    fma,
    load_some,
    splat,
    store_some,
    total,
    where,
)
from tailrace.kernels.cpu.vector import first as first_lane


@inlined
def sum_of_squares(x: Floats, width: int, mean: float) -> float:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        deviation = where(first_lanes(width - i), load_some(x + i, width - i) - mean, 0.0)
        squares = fma(deviation, deviation, squares)
    return total(squares)


@inlined
def normalize(
    x: Floats, out: Floats, width: int, weight: Floats, bias: Floats, eps: float, centered: int
) -> None:
    sums = splat(0.0)
    for i in range(0, width if centered else 0, LANES):
        sums += load_some(x + i, width - i)
    mean = np.float32(total(sums) / width)
    scale = 1 / np.sqrt(sum_of_squares(x, width, mean) / width + eps)
    for i in range(0, width, LANES):
        value = (load_some(x + i, width - i) - mean) * scale * load_some(weight + i, width - i)
        if bias:
            value += load_some(bias + i, width - i)
        store_some(out + i, value, width - i)


@inlined
def blend(x: Floats, x_scale: float, y: Floats, y_scale: float, out: Floats, width: int) -> None:
    for i in range(0, width, LANES):
        value = fma(load_some(y + i, width - i), y_scale, load_some(x + i, width - i) * x_scale)
        store_some(out + i, value, width - i)


@Native
def add_norm(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    x: Floats,
    x_stride: int,
    update: Floats,
    update_stride: int,
    scale: float,
    weight: Floats,
    bias: Floats,
    eps: float,
    centered: int,
    run: int,
    out: Floats,
    width: int,
) -> None:
    for row in range(first, end):
        source = x + row * x_stride
        if update:
            blend(source, 1.0, update + row * update_stride, scale, source, width)
        for start in range(0, width, run):
            normalize(source + start, out + row * width + start, run, weight, bias, eps, centered)


@Native
def add(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    x: Floats,
    x_stride: int,
    x_scale: float,
    y: Floats,
    y_stride: int,
    y_scale: float,
    out: Floats,
    width: int,
) -> None:
    for row in range(first, end):
        blend(x + row * x_stride, x_scale, y + row * y_stride, y_scale, out + row * width, width)


@Native
def gate(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    x: Floats,
    x_stride: int,
    gates: Floats,
    gates_stride: int,
    single: int,
    activation: int,
    limit: float,
    out: Floats,
    width: int,
) -> None:
    for row in range(first, end):
        own = gates + row * gates_stride
        for i in range(0, width, LANES):
            opening = splat(own[0]) if single else load_some(own + i, width - i)
            value = activate(opening, load_some(x + row * x_stride + i, width - i), activation, limit)
            store_some(out + row * width + i, value, width - i)


@Native
def take(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    x: Floats,
    x_stride: int,
    rows: Ints,
    out: Floats,
    out_stride: int,
    width: int,
) -> None:
    for row in range(first, end):
        source = x + (rows[row] if rows else row) * x_stride
        for i in range(0, width, LANES):
            store_some(out + row * out_stride + i, load_some(source + i, width - i), width - i)


@Native
def embed(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    table: Address,
    table_stride: int,
    storage: int,
    ids: Ints,
    scale: float,
    out: Floats,
    width: int,
) -> None:
    for row in range(first, end):
        panel = table + ids[row] // PANEL * table_stride
        for i in range(width):
            index = panel_index(storage, i, ids[row] % PANEL)
            if storage == FLOAT32:
                out[row * width + i] = floats_at(panel)[index] * scale
            else:
                out[row * width + i] = first_lane(read_short(shorts_at(panel) + index, storage)) * scale
