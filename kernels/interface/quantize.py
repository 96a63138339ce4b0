"""Our own int8 and int4, shared by all back ends.

Weights and activations are both turned by an orthogonal Hadamard matrix, in runs of 64 columns. That
leaves their product as it was and spreads outliers, which would otherwise set every scale.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace.kernels.interface.packed import Packed, Scales, Transform, rotate
from tailrace.kernels.interface.weights import Band, Deferred, Matrix, Quantization

INT4_GROUP = 32


def quantize(weight: Tensor, kind: Quantization, smoothing: Tensor | None = None) -> Packed:
    """Rows are independent, so callers can bound memory by passing a few at a time."""
    transform = Transform(scales=None if smoothing is None else 1 / smoothing, rotated=True)
    rotated = rotate(weight.float() if smoothing is None else weight * smoothing.to(weight.device))
    if kind == "int8":
        scales = torch.maximum(rotated.amax(1, True), -rotated.amin(1, True)).clamp_min_(1e-30) / 127
        codes = rotated.mul_(1 / scales).round_().to(torch.int8)
        return Packed(codes, 8, codes.shape[1], Scales(scales), transform=transform)
    groups = rotated.unflatten(1, (-1, INT4_GROUP))
    high, low = groups.amax(2, True), groups.amin(2, True)
    # The extreme value takes the level -8, which has no positive twin. A least-squares fit then
    # corrects the scale for the levels that rounding gave.
    scales = torch.where(high > -low, high, low) / -8
    levels = (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-8, 7)
    scales = (groups * levels).sum(2) / levels.square().sum(2).clamp_min_(1)
    codes = levels.add_(8).flatten(1).to(torch.uint8)
    return Packed(codes, 4, INT4_GROUP, Scales(scales.bfloat16()), zero=8, transform=transform)


def bands_of(matrix: Matrix, quantization: Quantization | None, device: torch.device) -> list[Band]:
    """What a back end is to hold. Floats are quantized on `device`, as their rows are asked for."""

    def held(band: Band) -> Band:
        if quantization is None:
            return band

        def convert(rows: slice) -> Packed:
            part = band[rows]
            return (
                part
                if isinstance(part, Packed)
                else quantize(part.to(device), quantization, matrix.smoothing)
            )

        return Deferred((band.shape[0], band.shape[1]), convert)

    return [
        held(band) for band in (matrix.weight if isinstance(matrix.weight, Sequence) else [matrix.weight])
    ]
