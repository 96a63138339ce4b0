"""Decides the form that each matrix takes in memory, and has a back end pack it."""

from collections.abc import Callable, Mapping

import torch

from tailrace.kernels.interface import (
    Kernels,
    Linear,
    Matrix,
    Quantization,
)
from tailrace.kernels.interface.quantize import INT4_GROUP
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


def pack_matrices(
    checkpoint: Checkpoint,
    kernels: Kernels,
    plan: Mapping[Projection, Quantization | None],
    progress: Progress | None = None,
) -> dict[Projection, Linear]:
    """Largest first: a matrix is in memory twice while it is packed, which is free while there is room."""
    linears = {}
    done, total = 0, sum(projection.parameters for projection in plan)
    for projection in sorted(plan, key=lambda projection: -projection.matrices[0].parameters):
        matrices = (read_matrix(checkpoint, matrix) for matrix in projection.matrices)
        count = len(projection.matrices)
        linears[projection] = kernels.pack(matrices, projection.activation, plan[projection], count)
        done += projection.parameters
        if progress:
            progress(done / total)
    checkpoint.tensors.close()
    return linears


def read_matrix(checkpoint: Checkpoint, spec: MatrixSpec) -> Matrix:
    bias = torch.cat([checkpoint.read(bias).flatten() for bias in spec.biases]) if spec.biases else None
    return Matrix([checkpoint.band(weight) for weight in spec.bands], bias)
