"""Sorts a matrix's bands into parts, each of which a back end stores and multiplies in one way."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.interface.packed import Packed, Scheme, Transform
from tailrace.kernels.interface.quantize import bands_of
from tailrace.kernels.interface.weights import Band, Matrix, Quantization


class Part(NamedTuple):
    scheme: Scheme | None  # None for floats
    transform: Transform
    bands: list[Band]
    inputs: int
    outputs: int
    bias: Tensor | None


def storage_of(band: Band) -> tuple[Scheme | None, Transform]:
    row = band[:1]
    return (row.scheme, row.transform) if isinstance(row, Packed) else (None, Transform())


def parts_of(
    matrices: Iterable[Matrix], quantization: Quantization | None, device: torch.device
) -> Iterator[list[Part]]:
    """Each matrix's parts, in order of output. They differ between matrices only in their numbers."""
    layouts = set()
    for matrix in matrices:
        parts, first = [], 0
        for storage, alike in groupby(bands_of(matrix, quantization, device), storage_of):
            bands = list(alike)
            outputs = sum(band.shape[0] for band in bands)
            bias = None if matrix.bias is None else matrix.bias[first : first + outputs]
            parts.append(Part(*storage, bands, bands[0].shape[1], outputs, bias))
            first += outputs
        layouts.add(tuple((part.scheme, part.transform.rotated, part.inputs, part.outputs) for part in parts))
        if len(layouts) > 1:
            raise ValueError("The experts of a layer must all be quantized in the same way.")
        yield parts


def stack_transforms(transforms: Sequence[Transform], inputs: int, device: torch.device) -> Transform:
    """One transform whose tensors have a row for each of these."""

    def stack(rows: list[Tensor | None], neutral: Tensor) -> Tensor | None:
        if all(row is None for row in rows):
            return None
        return torch.stack([neutral if row is None else row.to(neutral) for row in rows]).to(device)

    return Transform(
        stack([transform.order for transform in transforms], torch.arange(inputs, dtype=torch.int32)),
        stack([transform.scales for transform in transforms], torch.ones(inputs)),
        transforms[0].rotated,
    )
