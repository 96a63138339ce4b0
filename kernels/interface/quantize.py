"""Calibration-free weight quantization, shared by all back ends.

Weights and activations are both turned by an orthogonal Hadamard matrix, in runs of 64 columns. That
leaves their product as it was and spreads outliers, which would otherwise set every scale.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.weights import Mxfp4, Quantization

ROTATION = 64
INT4_GROUP = 32
MXFP4_GROUP = 32
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Quantized(NamedTuple):
    """The rotated weight is codes * scales. Inputs are padded to a multiple of ROTATION."""

    codes: Tensor  # int8 [outputs, inputs]: -127 to 127, or -8 to 7
    scales: Tensor  # int8: float32 [outputs, 1]; int4: bfloat16 [outputs, inputs / INT4_GROUP]


@cache
def hadamard(device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / ROTATION**0.5).to(device)


def rotate(x: Tensor) -> Tensor:
    x = x.float()
    if padding := -x.shape[1] % ROTATION:
        x = functional.pad(x, (0, padding))
    return (x.reshape(-1, ROTATION) @ hadamard(x.device)).view(x.shape)


def quantize(weight: Tensor, kind: Quantization) -> Quantized:
    """Rows are independent, so callers can bound memory by passing a few at a time."""
    rotated = rotate(weight)
    if kind == "int8":
        scales = torch.maximum(rotated.amax(1, True), -rotated.amin(1, True)).clamp_min_(1e-30) / 127
        return Quantized(rotated.mul_(1 / scales).round_().to(torch.int8), scales)
    groups = rotated.unflatten(1, (-1, INT4_GROUP))
    high, low = groups.amax(2, True), groups.amin(2, True)
    # The extreme value takes the code -8, which has no positive twin. A least-squares fit then
    # corrects the scale for the codes that rounding gave.
    scales = torch.where(high > -low, high, low) / -8
    codes = (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-8, 7)
    scales = (groups * codes).sum(2) / codes.square().sum(2).clamp_min_(1)
    return Quantized(codes.flatten(1).to(torch.int8), scales.bfloat16())


def dequantize(weight: Quantized | Mxfp4) -> Tensor:
    """Float32 values. Those of a `Quantized` are still rotated."""
    if isinstance(weight, Mxfp4):
        magnitudes = torch.tensor(E2M1_VALUES, device=weight.codes.device)
        nibbles = torch.stack([weight.codes & 15, weight.codes >> 4], dim=2).flatten(1)
        values = torch.cat([magnitudes, -magnitudes])[nibbles.int()]
        scales = torch.exp2(weight.exponents.float() - 127)
    else:
        values, scales = weight.codes.float(), weight.scales.float()
    return (values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)
