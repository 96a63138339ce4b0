"""One row for each text, from its tokens' rows, taken in order."""

from typing import get_args

import numpy as np

from tailrace.kernels.cpu.native import Address, Floats, Ints, Native
from tailrace.kernels.cpu.vector import LANES, fma, load_some, maximum, store_some
from tailrace.kernels.interface import Pooling

POOLINGS = get_args(Pooling)
MEAN, MEAN_SQRT_LEN, WEIGHTED_MEAN, MAX, FIRST, LAST = range(len(POOLINGS))


@Native
def pool(
    first: int,
    end: int,
    column: int,
    scratch: Address,
    x: Floats,
    x_stride: int,
    pooling: int,
    starts: Ints,
    ends: Ints,
    out: Floats,
    width: int,
) -> None:
    for text in range(first, end):
        start, count, target = starts[text], ends[text] - starts[text], out + text * width
        if pooling in (FIRST, LAST) and count > 0:
            start, count = start + (count - 1 if pooling == LAST else 0), 1
        for i in range(0, width, LANES):
            store_some(target + i, -np.inf if pooling == MAX and count > 0 else 0.0, width - i)
        for index in range(count):
            row = x + (start + index) * x_stride
            weight = 1 / (np.sqrt(count) if pooling == MEAN_SQRT_LEN else count)
            if pooling == WEIGHTED_MEAN:
                weight *= 2 * (index + 1) / (count + 1)
            for i in range(0, width, LANES):
                value, pooled = load_some(row + i, width - i), load_some(target + i, width - i)
                pooled = maximum(pooled, value) if pooling == MAX else fma(value, weight, pooled)
                store_some(target + i, pooled, width - i)
