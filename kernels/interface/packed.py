"""The one description of a quantized weight. A checkpoint format only converts to it."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ROTATION = 64  # inputs that the Hadamard matrix mixes


@cache
def hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / ROTATION**0.5).to(device, dtype)  # its entries are exact in every type


def rotate(x: Tensor) -> Tensor:
    """Pads the columns to a multiple of ROTATION."""
    if padding := -x.shape[1] % ROTATION:
        x = functional.pad(x, (0, padding))
    return (x.reshape(-1, ROTATION) @ hadamard(x.device, x.dtype)).view(x.shape)


@dataclass(frozen=True, eq=False)
class Transform:
    """What is done to activations before they meet the codes, in this order. Tensors may differ by row."""

    order: Tensor | None = None  # int32 [inputs]: the input that each column of codes takes
    scales: Tensor | None = None  # float32 [inputs]: multiplies each column
    rotated: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.order is None else x.gather(1, self.order.to(x.device).expand_as(x))
        x = x if self.scales is None else (x * self.scales.to(x.device)).to(x.dtype)
        return rotate(x) if self.rotated else x

    def __eq__(self, other: object) -> bool:
        def same(left: Tensor | None, right: Tensor | None) -> bool:
            return left is right if left is None or right is None else torch.equal(left, right)

        return (
            isinstance(other, Transform)
            and self.rotated == other.rotated
            and same(self.order, other.order)
            and same(self.scales, other.scales)
        )


class Scales(NamedTuple):
    """A number for each group: a float, or a small integer times a float that a block of groups shares."""

    floats: Tensor  # float16, bfloat16 or float32 [outputs, groups or blocks]
    multipliers: Tensor | None = None  # int8 [outputs, groups]
    bits: int = 8  # if fewer, the multipliers are from 0 to 2**bits - 1

    def rows(self, rows: slice) -> "Scales":
        return Scales(
            self.floats[rows], None if self.multipliers is None else self.multipliers[rows], self.bits
        )

    def product(self) -> Tensor:
        """Float32 [outputs, groups]."""
        if self.multipliers is None:
            return self.floats.float()
        blocks = self.multipliers.unflatten(1, (self.floats.shape[1], -1))
        return (blocks * self.floats.float()[..., None]).flatten(1)


class Field(NamedTuple):
    """How one of a packed weight's tensors of factors is stored. Two of the same name multiply."""

    name: Literal["scale", "offset", "zero"]
    dtype: torch.dtype
    span: int  # inputs per number
    bits: int  # 4 if two numbers fit a byte


class Scheme(NamedTuple):
    """All that a kernel's code depends on."""

    dtype: torch.dtype  # of the codes
    bits: int
    zero: int
    table: tuple[int, ...] | None
    fields: tuple[Field, ...]  # none if there is only a scale for each output, which can follow the sum


def planes(bits: int) -> list[tuple[int, int]]:
    """A code is stored in pieces that divide a byte. These are their widths, and their lowest bits."""
    return [(width, bits & -2 * width) for width in (8, 4, 2, 1) if bits & width]


@dataclass(frozen=True, eq=False)
class Packed:
    """weight = level * scale - offset, where a code's level is table[code], or else code - zero.

    The product is transform(x) @ weight.T. Tensors may have any strides. Codes take a byte each here, and
    `bits` once a back end holds them.
    """

    codes: Tensor  # [outputs, inputs]: uint8 below 2**bits, or int8 or float8_e4m3fn
    bits: int  # 2, 3, 4, 5, 6 or 8
    group: int  # inputs per scale and offset: 16, a multiple of 32, or all. The last group may be short
    scales: Scales
    offsets: Scales | None = None
    zero: int | Tensor = 0  # or uint8 [outputs, groups]
    table: tuple[int, ...] | None = None  # for 4 bits: sixteen levels from -128 to 127
    transform: Transform = field(default_factory=Transform)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, rows: slice) -> "Packed":
        offsets = self.offsets and self.offsets.rows(rows)
        zero = self.zero[rows] if isinstance(self.zero, Tensor) else self.zero
        return replace(
            self, codes=self.codes[rows], scales=self.scales.rows(rows), offsets=offsets, zero=zero
        )

    @property
    def scheme(self) -> Scheme:
        fields, zero = tuple(self.fields()), 0 if isinstance(self.zero, Tensor) else self.zero
        per_output = len(fields) == 1 and self.group >= self.shape[1]
        return Scheme(self.codes.dtype, self.bits, zero, self.table, () if per_output else fields)

    def fields(self) -> dict[Field, Tensor]:
        group = self.group if self.group < self.shape[1] else self.shape[1] + -self.shape[1] % 32
        found = {Field("zero", torch.uint8, group, 8): self.zero} if isinstance(self.zero, Tensor) else {}
        names: dict[Literal["scale", "offset"], Scales | None] = {
            "scale": self.scales,
            "offset": self.offsets,
        }
        for name, scales in names.items():
            if scales:
                floats, multipliers, bits = scales
                block = group if multipliers is None else group * multipliers.shape[1] // floats.shape[1]
                found[Field(name, floats.dtype, block, 8 * floats.itemsize)] = floats
                if multipliers is not None:
                    found[Field(name, torch.int8, group, 4 if bits <= 4 else 8)] = multipliers
        return found

    def dequantize(self) -> Tensor:
        """The weight in float32, with its columns as the transform leaves the activations'."""

        def by_column(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(self.group, dim=1)[:, : self.shape[1]]

        if self.table:
            levels = torch.tensor(self.table, dtype=torch.float32, device=self.codes.device)[self.codes.int()]
        else:
            levels = self.codes.float() - (
                by_column(self.zero) if isinstance(self.zero, Tensor) else self.zero
            )
        weight = levels * by_column(self.scales.product())
        return weight - by_column(self.offsets.product()) if self.offsets else weight
