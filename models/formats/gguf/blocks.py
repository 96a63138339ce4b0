"""GGUF's types of block, each as the packed weight with the same values."""

from collections.abc import Callable

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import dequantize, quants
from torch import Tensor

from tailrace.kernels.interface.packed import Packed, Scales
from tailrace.models.formats.bits import unpack
from tailrace.models.formats.mxfp4 import mxfp4

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
IQ4_LEVELS = quants.IQ4_NL.kvalues
SIX_BITS, LOW_FOUR, HIGH_TWO = 0x3F3F3F3F, 0x0F0F0F0F, 0x30303030


def decode(data: np.ndarray, kind: Type) -> Packed | Tensor:
    """Bytes, [rows, row bytes]. Raises NotImplementedError for a type that the `gguf` package cannot read."""
    if kind in FLOATS:
        return torch.from_numpy(data).view(FLOATS[kind])
    return PACKED[kind](data) if kind in PACKED else torch.from_numpy(dequantize(data, kind))


def _fields(data: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """Each block has fields of these sizes. For each field, its bytes in all blocks of a row."""
    blocks = data.view([(str(number), f"V{size}") for number, size in enumerate(sizes)])
    return [blocks[str(number)].copy().view(np.uint8) for number in range(len(sizes))]


def _scales(halves: np.ndarray, multipliers: np.ndarray | None = None, bits: int = 8) -> Scales:
    small = None if multipliers is None else torch.from_numpy(multipliers.view(np.int8))
    return Scales(torch.from_numpy(halves.view(np.float16)), small, bits)


def _negated(halves: np.ndarray) -> Scales:
    return _scales(halves.view(np.uint16) ^ 0x8000)


def _join(low: np.ndarray, high: np.ndarray, low_bits: int) -> np.ndarray:
    high *= 1 << low_bits  # NumPy multiplies bytes much faster than it shifts them
    low |= high
    return low


def _five_bits(low: np.ndarray, high: np.ndarray) -> Tensor:
    return torch.from_numpy(_join(unpack(low, 4, 16), np.unpackbits(high, axis=1, bitorder="little"), 4))


def _q4_0(data: np.ndarray) -> Packed:
    scale, codes = _fields(data, 2, 16)
    return Packed(torch.from_numpy(unpack(codes, 4, 16)), 4, 32, _scales(scale), zero=8)


def _q4_1(data: np.ndarray) -> Packed:
    scale, least, codes = _fields(data, 2, 2, 16)
    return Packed(torch.from_numpy(unpack(codes, 4, 16)), 4, 32, _scales(scale), _negated(least))


def _q5_0(data: np.ndarray) -> Packed:
    scale, high, low = _fields(data, 2, 4, 16)
    return Packed(_five_bits(low, high), 5, 32, _scales(scale), zero=16)


def _q5_1(data: np.ndarray) -> Packed:
    scale, least, high, low = _fields(data, 2, 2, 4, 16)
    return Packed(_five_bits(low, high), 5, 32, _scales(scale), _negated(least))


def _q8_0(data: np.ndarray) -> Packed:
    scale, codes = _fields(data, 2, 32)
    return Packed(torch.from_numpy(codes.view(np.int8)), 8, 32, _scales(scale))


def _q2_k(data: np.ndarray) -> Packed:
    pairs, codes, scale, offset = _fields(data, 16, 64, 2, 2)
    scales, offsets = _scales(scale, pairs & 15, 4), _scales(offset, pairs >> 4, 4)
    return Packed(torch.from_numpy(unpack(codes, 2, 32)), 2, 16, scales, offsets)


def _q3_k(data: np.ndarray) -> Packed:
    high, low, scales_low, scales_high, scale = _fields(data, 32, 64, 8, 4, 2)
    codes = _join(unpack(low, 2, 32), unpack(high, 1, 32), 2)
    multipliers = _join(unpack(scales_low, 4, 8), unpack(scales_high, 2, 4), 4) - 32
    return Packed(torch.from_numpy(codes), 3, 16, _scales(scale, multipliers), zero=4)


def _six_bit_scales(scale: np.ndarray, offset: np.ndarray, packed: np.ndarray) -> tuple[Scales, Scales]:
    """Three words: four scales; four offsets; four more of each, with their top bits in the first two."""
    words = packed.view(np.uint32)

    def eight(first: np.ndarray, low: np.ndarray) -> np.ndarray:
        both = np.empty((len(words), 2 * first.shape[1]), np.uint32)
        both[:, 0::2], both[:, 1::2] = first & SIX_BITS, low & LOW_FOUR | first >> 2 & HIGH_TWO
        return both

    scales, offsets = eight(words[:, 0::3], words[:, 2::3]), eight(words[:, 1::3], words[:, 2::3] >> 4)
    return _scales(scale, scales, 6), _scales(offset, offsets, 6)


def _q4_k(data: np.ndarray) -> Packed:
    *scales, codes = _fields(data, 2, 2, 12, 128)
    return Packed(torch.from_numpy(unpack(codes, 4, 32)), 4, 32, *_six_bit_scales(*scales))


def _q5_k(data: np.ndarray) -> Packed:
    *scales, high, low = _fields(data, 2, 2, 12, 32, 128)
    codes = _join(unpack(low, 4, 32), unpack(high, 1, 32), 4)
    return Packed(torch.from_numpy(codes), 5, 32, *_six_bit_scales(*scales))


def _q6_k(data: np.ndarray) -> Packed:
    low, high, multipliers, scale = _fields(data, 128, 64, 16, 2)
    codes = _join(unpack(low, 4, 64), unpack(high, 2, 32), 4)
    return Packed(torch.from_numpy(codes), 6, 16, _scales(scale, multipliers), zero=32)


def _iq4_nl(data: np.ndarray) -> Packed:
    scale, codes = _fields(data, 2, 16)
    return Packed(torch.from_numpy(unpack(codes, 4, 16)), 4, 32, _scales(scale), table=IQ4_LEVELS)


def _iq4_xs(data: np.ndarray) -> Packed:
    scale, scales_high, scales_low, codes = _fields(data, 2, 2, 4, 128)
    scales = _scales(scale, _join(unpack(scales_low, 4), unpack(scales_high, 2), 4) - 32)
    return Packed(torch.from_numpy(unpack(codes, 4, 16)), 4, 32, scales, table=IQ4_LEVELS)


def _mxfp4(data: np.ndarray) -> Packed:
    exponents, codes = _fields(data, 1, 16)
    return mxfp4(unpack(codes, 4, 16), exponents)


PACKED: dict[Type, Callable[[np.ndarray], Packed]] = {
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.Q8_0: _q8_0,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
}
