"""The operations a model needs. Each back end implements `Kernels`; the reference defines the results."""

from tailrace.kernels.interface.kernels import Kernels, Replay
from tailrace.kernels.interface.operands import (
    IDENTITY,
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    CacheKind,
    DeltaNet,
    Experts,
    Linear,
    Mask,
    Norm,
    Pooling,
    SamplingBatch,
    Scores,
)
from tailrace.kernels.interface.packed import Packed, Scales, Transform
from tailrace.kernels.interface.weights import Band, Deferred, Matrix, Quantization

__all__ = [
    "IDENTITY",
    "PAGE_SIZE",
    "Activation",
    "Attention",
    "Band",
    "Batch",
    "CacheKind",
    "Deferred",
    "DeltaNet",
    "Experts",
    "Kernels",
    "Linear",
    "Mask",
    "Matrix",
    "Norm",
    "Packed",
    "Pooling",
    "Quantization",
    "Replay",
    "SamplingBatch",
    "Scales",
    "Scores",
    "Transform",
]
