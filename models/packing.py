"""Decides the form that each matrix takes in memory, and has a back end pack it."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from tailrace.kernels.interface import (
    Kernels,
    Linear,
    Matrix,
    Quantization,
)
from tailrace.kernels.interface.quantize import INT4_GROUP
from tailrace.models.calibration import smoothing
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.spec import ModelSpec, find
from tailrace.models.weights import MatrixSpec, Projection

Progress = Callable[[float], object]

BITS = {"int8": 8, "int4": 4 + 16 / INT4_GROUP}


def weight_bytes(spec: ModelSpec, dtype: torch.dtype, quantization: Quantization | None = None) -> int:
    """About what the matrices take once loaded."""
    bits = 0.0
    for projection, kind in plan_packing(spec, quantization).items():
        otherwise = BITS[kind] if kind else 8 * dtype.itemsize
        for band in projection.matrices[0].bands:
            bits += len(projection.matrices) * band.shape.numel() * (band.packed_bits or otherwise)
    return int(bits / 8)


def is_quantized(spec: ModelSpec) -> bool:
    """Whether the checkpoint came packed. If only its experts did, most of what a token reads is floats."""
    return any(part.packed and len(part.matrices) == 1 for part in find(spec, Projection))


def plan_packing(spec: ModelSpec, quantization: Quantization | None) -> dict[Projection, Quantization | None]:
    """What to pack, and how. An unquantized tied head serves as the embedding too."""
    plan: dict[Projection, Quantization | None] = {}
    for projection in find(spec, Projection):
        if quantization is None or projection.narrowest == "float" or projection.packed:
            plan[projection] = None
        else:
            plan[projection] = "int8" if projection.narrowest == "int8" else quantization
    if isinstance(spec.head, Projection) and spec.tied and plan[spec.head] is None:
        del plan[spec.embedding]
    return plan


class Packer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        plan: Mapping[Projection, Quantization | None],
        progress: Progress | None = None,
    ):
        self._checkpoint, self._kernels, self._plan, self._progress = checkpoint, kernels, plan, progress
        self._done, self._total = 0, sum(projection.parameters for projection in plan)
        self._linears: dict[Projection, Linear] = {}

    def pack(self, projection: Projection, input_squares: Tensor | None = None) -> Linear:
        """Only once for each. With the mean square of each input, it is smoothed for quantization."""
        if projection not in self._linears:
            matrices = (read_matrix(self._checkpoint, spec, input_squares) for spec in projection.matrices)
            self._linears[projection] = self._kernels.pack(
                matrices, projection.activation, self._plan[projection], len(projection.matrices)
            )
            self._done += projection.parameters
            if self._progress:
                self._progress(self._done / self._total)
        return self._linears[projection]

    def pack_all(self, projections: Iterable[Projection]) -> dict[Projection, Linear]:
        """Largest first: packing may hold a matrix twice, which is free while there is room."""
        by_size = sorted(projections, key=lambda projection: -projection.matrices[0].parameters)
        linears = {projection: self.pack(projection) for projection in by_size}
        self._checkpoint.tensors.close()
        return linears


def read_matrix(checkpoint: Checkpoint, spec: MatrixSpec, input_squares: Tensor | None = None) -> Matrix:
    bias = torch.cat([checkpoint.read(bias).flatten() for bias in spec.biases]) if spec.biases else None
    bands = [checkpoint.band(weight) for weight in spec.bands]
    return Matrix(bands, bias, None if input_squares is None else smoothing(input_squares, bands))
