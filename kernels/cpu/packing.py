"""Lays weights out in panels, once, at load."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.cpu.formats import DEPTH, FLOAT_FORMATS, PANEL, Format, packed_format
from tailrace.kernels.cpu.memory import Arena
from tailrace.kernels.cpu.native import (
    I8,
    I64,
    Address,
    Ints,
    Longs,
    Native,
    inlined,
    ints_at,
    primitive,
    shorts_at,
)
from tailrace.kernels.cpu.vector import LANES
from tailrace.kernels.interface import Activation, Band, Linear, Matrix, Packed, Quantization, Transform
from tailrace.kernels.interface.packed import ROTATION
from tailrace.kernels.interface.parts import Part, parts_of, stack_transforms

CPU = torch.device("cpu")
SLICE_VALUES = 1 << 21  # enough to hide Python's share of the work
QUANTIZED_AT_ONCE = 1 << 19  # so that the float32 temporaries stay in the processor's cache


class Panels(NamedTuple):
    """One part of each matrix."""

    format: Format
    outputs: int  # before gating
    gated: bool  # if so, a panel holds gates in one half, and what they gate in the other
    weights: Tensor  # uint8 [count, panels, segments, segment bytes]
    finish: Tensor  # [count, panels, 2, PANEL]: each output's scale, then its bias
    transform: Transform  # with a row for each matrix

    def places(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The panel of each of these outputs, and its lane there."""
        outputs = np.arange(first, end)
        if not self.gated:
            return np.divmod(outputs, PANEL)
        sides, outputs = np.divmod(outputs, self.outputs // 2)
        return outputs // LANES, outputs % LANES + sides * LANES


@dataclass(frozen=True)
class PanelLinear(Linear):
    parts: list[Panels]


@primitive
def longs_at(builder: Any, address: Address) -> Longs:
    return builder.inttoptr(address, I64.as_pointer())


@primitive
def copy_byte(builder: Any, source: Address, target: Address) -> None:
    builder.store(
        builder.load(builder.inttoptr(source, I8.as_pointer())), builder.inttoptr(target, I8.as_pointer())
    )


@inlined
def gather_plane(codes: Ints, out: Ints, bits: int, lowest: int) -> Ints:
    """Packs these bits of DEPTH codes into as many words, and returns their end."""
    for index in range(bits):
        word = 0
        for place in range(8 // bits):
            word |= (
                codes[index * (8 // bits) + place] >> lowest & ((1 << bits) - 1) * 0x01010101
            ) << place * bits
        out[index] = word
    return out + bits


@Native
def split_planes(source: Address, count: int, bits: int, target: Address) -> None:
    """The planes are those of `planes`, spelled out so that their loops unroll."""
    out = ints_at(target)
    for start in range(0, count, DEPTH):
        codes = ints_at(source + start)
        if bits & 4:
            out = gather_plane(codes, out, 4, 0)
        if bits & 2:
            out = gather_plane(codes, out, 2, bits & 4)
        if bits & 1:
            out = gather_plane(codes, out, 1, bits & 6)


@Native
def scatter(
    source: Address,
    rows: int,
    items: int,
    size: int,
    targets: Address,
    segment_items: int,
    segment_bytes: int,
) -> None:
    """Deals each row's items of `size` bytes to its lane, which starts at targets[row]."""
    for first in range(0, rows, PANEL):
        for segment, start in enumerate(range(0, items, segment_items)):
            count = min(segment_items, items - start)
            for row in range(first, min(first + PANEL, rows)):
                here = source + (row * items + start) * size
                there = longs_at(targets)[row] + segment * segment_bytes
                for item in range(count):
                    if size == 4:
                        ints_at(there)[item * PANEL] = ints_at(here)[item]
                    elif size == 2:
                        shorts_at(there)[item * PANEL] = shorts_at(here)[item]
                    else:
                        copy_byte(here + item, there + item * PANEL)


@cache
def without_gil(function: Native) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(function.parameters))(function.address)


def padded(x: Tensor, multiple: int) -> Tensor:
    extra = -x.shape[1] % multiple
    return (functional.pad(x, (0, extra)) if extra else x).contiguous()


def stored_codes(weight: Packed) -> Tensor:
    codes = padded(weight.codes.view(torch.uint8), DEPTH)
    if weight.bits == 8:
        return codes ^ 128 if weight.codes.dtype == torch.int8 else codes
    out = torch.empty(len(codes), codes.shape[1] * weight.bits // 8, dtype=torch.uint8)
    without_gil(split_planes)(codes.data_ptr(), codes.numel(), weight.bits, out.data_ptr())
    return out


def fill(panels: Panels, index: int, first: int, weight: Tensor | Packed) -> None:
    """Writes some rows of matrix `index`, from output `first` on."""
    form, (panel, lane) = panels.format, panels.places(first, first + weight.shape[0])
    addresses = (
        panels.weights.data_ptr() + index * panels.weights.stride(0) + panel * panels.weights.stride(1)
    )

    def write(rows: Tensor, size: int, start: int, length: int) -> None:
        """Into these bytes of every segment."""
        targets, items = addresses + start + lane * size, rows.shape[1] * rows.itemsize // size
        lanes = targets.ctypes.data, length // (PANEL * size), form.segment_bytes
        without_gil(scatter)(rows.data_ptr(), len(targets), items, size, *lanes)

    body = form.header_bytes, form.segment_bytes - form.header_bytes
    if isinstance(weight, Tensor):
        write(padded(weight.to(getattr(torch, form.name)), DEPTH), form.step_bytes // PANEL, *body)
        return
    write(stored_codes(weight), 4, *body)
    for field, numbers in weight.fields().items():
        if field not in form.fields:
            panels.finish.numpy()[index, panel, 0, lane] = numbers[:, 0].float().numpy()
            continue
        if field.bits == 4:
            low, high = padded(numbers, 2).unflatten(1, (-1, 2)).unbind(2)
            numbers = low | high << 4
        write(numbers.contiguous(), numbers.itemsize, form.start_of(field), form.bytes_of(field))


def fill_share(panels: Panels, index: int, first: int, band: Band, threads: int, thread: int) -> None:
    """Each thread takes one run of a band's rows, or else all would wait while one faults in a huge page."""
    (rows, inputs), values = band.shape, QUANTIZED_AT_ONCE if panels.transform.rotated else SLICE_VALUES
    at_once, share = max(values // (PANEL * inputs), 1) * PANEL, ceil(rows / threads / PANEL) * PANEL
    end = min((thread + 1) * share, rows)
    for start in range(thread * share, end, at_once):
        fill(panels, index, first + start, band[start : min(start + at_once, end)])


def allocate(part: Part, gated: bool, count: int, dtype: torch.dtype, arena: Arena) -> Panels:
    form = packed_format(part.scheme, part.transform.rotated, dtype) if part.scheme else FLOAT_FORMATS[dtype]
    inputs = part.inputs + -part.inputs % (ROTATION if part.transform.rotated else 1)
    panels = ceil(part.outputs / PANEL)
    weights = arena.zeros(count, panels, ceil(inputs / form.span), form.segment_bytes)
    finish = torch.zeros(count, panels, 2, PANEL)
    finish[:, :, 0] = 1
    return Panels(form, part.outputs, gated, weights, finish, part.transform)


@contextmanager
def torch_threads() -> Iterator[tuple[Executor, int]]:
    """As many threads as torch would use, each running torch alone: slices are too small to split."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads) as pool:
            yield pool, threads
    finally:
        torch.set_num_threads(threads)


def pack(
    matrices: Iterable[Matrix],
    activation: Activation,
    quantization: Quantization | None,
    count: int,
    dtype: torch.dtype,
    arena: Arena,
) -> PanelLinear:
    without_gil(scatter), without_gil(split_planes)  # compiled once, rather than by every thread
    transforms = []
    with torch_threads() as (pool, threads):
        for index, parts in enumerate(parts_of(matrices, quantization, CPU)):
            if index == 0:
                gated = activation.gated and len(parts) == 1
                stored = [allocate(part, gated, count, dtype, arena) for part in parts]
            transforms.append([part.transform for part in parts])
            for part, panels in zip(parts, stored, strict=True):
                if part.bias is not None:
                    panel, lane = panels.places(0, part.outputs)
                    panels.finish.numpy()[index, panel, 1, lane] = part.bias.float().numpy()
                first = 0
                for band in part.bands:
                    list(pool.map(partial(fill_share, panels, index, first, band, threads), range(threads)))
                    first += band.shape[0]
    stored = [
        panels._replace(transform=stack_transforms(own, parts[0].inputs, CPU))
        for panels, *own in zip(stored, *transforms, strict=True)
    ]
    outputs = sum(part.outputs for part in parts) // (2 if activation.gated else 1)
    return PanelLinear(parts[0].inputs, outputs, activation, stored)
