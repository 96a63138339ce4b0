"""Weights as a back end is given them, before it packs them."""

from typing import Literal, NamedTuple

from torch import Tensor

Quantization = Literal["int8", "int4"]


class Mxfp4(NamedTuple):
    codes: Tensor  # uint8 [outputs, inputs / 2]: E2M1 values, the low nibble first
    exponents: Tensor  # uint8 [outputs, inputs / 32]: a group's scale is 2 ** (exponent - 127)


class Matrix(NamedTuple):
    """A weight as the loader reads it: on the CPU, in any float type, with any strides."""

    weight: Tensor | Mxfp4  # [outputs, inputs]
    bias: Tensor | None = None
