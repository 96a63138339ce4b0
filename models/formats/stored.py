"""What every format offers the loader: a list of entries, and matrices that are decoded row by row."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.interface import Deferred
from tailrace.kernels.interface.packed import Packed, Scales, Transform
from tailrace.models.weights import Weight

Index = slice | np.ndarray
FINER_GROUPS = (128, 64, 32, 16)


class Entry(NamedTuple):
    full_name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str | None  # a string names a type that no weight may have; None suits any
    packed_bits: float = 0  # for each weight, with its share of the scales
    by_rows: bool = False  # a `StoredMatrix`, [..., outputs, inputs] even where the family transposes it


@dataclass(frozen=True)
class StoredMatrix:
    shape: tuple[int, int]  # outputs, inputs
    decode: Callable[[Index], Packed | Tensor]  # these of the file's rows, with all of its columns
    rows: np.ndarray | None = None  # the file's row for each output, if they are in another order
    columns: np.ndarray | None = None  # the file's column for each input
    groups: np.ndarray | None = None  # the group of each of the file's columns, if they are not in runs

    def band(self, outputs: np.ndarray, inputs: np.ndarray) -> Deferred:
        rows = outputs if self.rows is None else self.rows[outputs]
        columns = inputs if self.columns is None else self.columns[inputs]
        cut = _column_cut(self.decode(slice(0, 1)), columns, self.groups)
        return Deferred((len(rows), len(columns)), lambda some: cut(self.decode(_as_index(rows[some]))))

    def widened(self) -> Tensor:
        return widen(self.band(*map(np.arange, self.shape))[:])


class Tensors(Protocol):
    entries: dict[str, Entry]  # by their names in transformers, without wrappers such as `model.`

    def read(self, weight: Weight) -> Tensor | StoredMatrix:
        """The stored tensor, or the weight's expert in it. A tensor may be a view of a mapped file."""

    def close(self) -> None:
        """Tensors that are still in use keep their file mapped. The next read opens it again."""


def widen(weight: Packed | Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    order = weight.transform.order
    return weight.dequantize() if order is None else weight.dequantize()[:, order.argsort()]


@cache
def log_widening(what: str) -> None:
    logging.getLogger("tailrace").warning("%s are widened to floats, which take more memory and time.", what)


def _as_index(positions: np.ndarray) -> Index:
    """A slice where one will do, since it copies nothing."""
    first = int(positions[0])
    in_order = np.array_equal(positions, np.arange(first, first + len(positions)))
    return slice(first, first + len(positions)) if in_order else positions


def _take(tensor: Tensor, columns: Index) -> Tensor:
    if isinstance(columns, slice):
        return tensor[:, columns]
    as_integers = tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
    return torch.from_numpy(as_integers.numpy().take(columns, axis=1)).view(tensor.dtype)


def _column_cut(sample: Packed | Tensor, columns: np.ndarray, groups: np.ndarray | None) -> Callable:
    """What takes these columns of rows like the sample. Codes stay in groups, and activations follow them."""
    index = _as_index(columns)
    if isinstance(sample, Tensor):
        return lambda rows: _take(rows, index)
    sizes = (min(sample.group, len(columns)), *(size for size in FINER_GROUPS if size < sample.group))
    sizes = tuple(size for size in sizes if size in (16, len(columns)) or size % 32 == 0)
    whole = isinstance(index, slice) and len(columns) == sample.shape[1]
    if whole and groups is None and sample.group in sizes:
        return lambda rows: rows

    groups = (columns // sample.group) if groups is None else groups[columns]
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order])) + 1
    size = next((size for size in sizes if not (starts % size).any()), None)
    if size is None:
        log_widening("Matrices whose groups of inputs are cut unevenly")
        return lambda rows: _regroup(rows, index, groups, 1).dequantize()
    in_order = isinstance(_as_index(order), slice)
    transform = Transform(order=None if in_order else torch.from_numpy(order.astype(np.int32)))
    index, kept = _as_index(columns[order]), groups[order][::size]
    return lambda rows: replace(_regroup(rows, index, kept, size), transform=transform)


def _regroup(weight: Packed, columns: Index, groups: np.ndarray, size: int) -> Packed:
    """Those columns, of which each run of `size` takes its scale from one of `groups`."""
    index = _as_index(groups)

    def cut(scales: Scales) -> Scales:
        if scales.multipliers is None:
            return Scales(_take(scales.floats, index))
        block = scales.multipliers.shape[1] // scales.floats.shape[1]
        blocks = groups[::block] // block
        if not np.array_equal(groups // block, blocks.repeat(block)):
            return Scales(_take(scales.product(), index))  # exact in float32
        return Scales(_take(scales.floats, _as_index(blocks)), _take(scales.multipliers, index), scales.bits)

    return replace(
        weight,
        codes=_take(weight.codes, columns),
        group=size,
        scales=cut(weight.scales),
        offsets=weight.offsets and cut(weight.offsets),
        zero=_take(weight.zero, index) if isinstance(weight.zero, Tensor) else weight.zero,
    )
