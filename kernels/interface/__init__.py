"""The operations a decoder needs. Each back end implements `Kernels`; the reference defines the results."""

from tailrace.kernels.interface.kernels import Kernels, Replay
from tailrace.kernels.interface.operands import (
    IDENTITY,
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    DeltaNet,
    Experts,
    Linear,
    Matrix,
    Mxfp4,
    Norm,
    Quantization,
    SamplingBatch,
    Scores,
)

__all__ = [
    "IDENTITY",
    "PAGE_SIZE",
    "Activation",
    "Attention",
    "Batch",
    "DeltaNet",
    "Experts",
    "Kernels",
    "Linear",
    "Matrix",
    "Mxfp4",
    "Norm",
    "Quantization",
    "Replay",
    "SamplingBatch",
    "Scores",
]
