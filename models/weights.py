"""Descriptions of weights: where each is stored, and how it becomes what the kernels take."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.interface import IDENTITY, Activation


class Selection(NamedTuple):
    outputs: np.ndarray
    inputs: np.ndarray
    transposed: bool  # the family expects it stored as [inputs, outputs]


@dataclass(frozen=True, eq=False)
class Weight:
    """A view of a stored tensor. Files are mapped, so only what the view covers is ever read."""

    name: str | None  # None is all ones
    stored_shape: tuple[int, ...]
    expert: int | None = None  # if the stored tensor stacks experts, the one to take before the view
    view: Callable[[Tensor], Tensor] = lambda stored: stored
    packed_bits: float = 0  # per value, scales included, if the checkpoint has it quantized; set on loading

    @cached_property
    def shape(self) -> torch.Size:
        hollow = torch.ones(()).expand(self.stored_shape)
        return self.view(hollow if self.expert is None else hollow[0]).shape

    def selection(self) -> Selection | None:
        """The rows and columns of a stored matrix that the view takes, or None if it computes anything."""
        shape = self.stored_shape[-2:]
        grids = torch.arange(shape[0])[:, None].expand(shape), torch.arange(shape[1]).expand(shape)
        first, second = map(self.view, grids)
        if first.untyped_storage().data_ptr() != grids[0].untyped_storage().data_ptr():
            return None
        transposed = first.stride(-1) > second.stride(-1)
        outputs, inputs = (second, first) if transposed else (first, second)
        return Selection(
            outputs[..., 0].flatten().numpy(), inputs[(0,) * (inputs.ndim - 1)].numpy(), transposed
        )

    def then(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        return replace(self, view=lambda stored: change(self.view(stored)))


@dataclass(frozen=True, eq=False)
class MatrixSpec:
    """A matrix, as bands of rows that are fused at load. Each band is [..., inputs]."""

    bands: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()  # one per band, or none

    @property
    def parameters(self) -> int:
        return sum(prod(band.shape) for band in self.bands)

    def rows(self, select: Callable[[Tensor], Tensor]) -> "MatrixSpec":
        """Applies a selection along the first dimension to weights and biases alike."""
        groups = (self.bands, self.biases)
        return MatrixSpec(*(tuple(weight.then(select) for weight in group) for group in groups))

    def split(self, *sizes: int) -> list["MatrixSpec"]:
        bounds = pairwise(accumulate(sizes, initial=0))
        return [self.rows(itemgetter(slice(start, stop))) for start, stop in bounds]

    def unweave(self, ways: int, run: int) -> list["MatrixSpec"]:
        """Separates matrices whose rows take turns, `run` at a time."""
        woven = self.rows(lambda weight: weight.unflatten(0, (-1, ways, run)))
        return [woven.rows(itemgetter((slice(None), way))) for way in range(ways)]


def fuse(matrices: Iterable[MatrixSpec]) -> MatrixSpec:
    groups = zip(*((matrix.bands, matrix.biases) for matrix in matrices), strict=True)
    return MatrixSpec(*(sum(group, ()) for group in groups))


@dataclass(frozen=True, eq=False)
class Projection:
    """What becomes one packed `Linear`."""

    matrices: tuple[MatrixSpec, ...]  # one, or one per expert
    activation: Activation = IDENTITY
    narrowest: Literal["int4", "int8", "float"] = "int4"  # how far quantization may go

    @property
    def parameters(self) -> int:
        return self.matrices[0].parameters * len(self.matrices)

    @property
    def packed(self) -> bool:
        return all(band.packed_bits for band in self.matrices[0].bands)
