"""How weights lie on the device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import Activation, Linear, Matrix, Mxfp4, Quantization
from tailrace.kernels.interface.quantize import INT4_GROUP, quantize

STEP = 128  # columns of a packed matrix that are read together
QUANTIZED_AT_ONCE = 2**24  # elements, which bounds the memory that loading needs

Format = Literal["plain", "int8", "int4", "mxfp4"]


@dataclass(frozen=True)
class DeviceLinear(Linear):
    """Packed weights are [count, steps, outputs, bytes], so that a tile is one run of memory.

    Byte i of a 4-bit step holds column i in its low half and column i + STEP / 2 in its high half.
    """

    format: Format
    weights: Tensor  # plain: [count, outputs, inputs]
    scales: Tensor | None  # [count, groups, outputs]; one group for int8, exponents for MXFP4
    biases: Tensor | None  # float32 [count, outputs]
    narrow_bias: Tensor | None  # the first bias in the type of the weights, as cuBLAS wants it


def in_steps(columns: Tensor, size: int) -> Tensor:
    """[outputs, columns] to [steps, outputs, size], padded with zeros."""
    return functional.pad(columns, (0, -columns.shape[1] % size)).unflatten(1, (-1, size)).transpose(0, 1)


def pack_nibbles(nibbles: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    low, high = in_steps(nibbles, STEP).chunk(2, dim=2)
    return low | high << 4, functional.pad(scales, (0, -scales.shape[1] % (STEP // INT4_GROUP))).T


def pack_weight(
    weight: Tensor | Mxfp4, quantization: Quantization | None, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    if isinstance(weight, Mxfp4):
        codes = weight.codes.to(device)
        return pack_nibbles(
            torch.stack([codes & 15, codes >> 4], dim=2).flatten(1), weight.exponents.to(device)
        )
    if quantization is None:
        return weight, None
    slices = weight.split(max(QUANTIZED_AT_ONCE // weight.shape[1], 1))
    codes, scales = map(
        torch.cat, zip(*(quantize(rows.to(device), quantization) for rows in slices), strict=True)
    )
    if quantization == "int8":
        return in_steps(codes, STEP), scales.T
    return pack_nibbles((codes + 8).to(torch.uint8), scales.to(dtype))


def pack(
    matrices: Iterable[Matrix],
    activation: Activation,
    quantization: Quantization | None,
    count: int,
    device: torch.device,
    dtype: torch.dtype,
) -> DeviceLinear:
    stacks: dict[str, Tensor] = {}

    def put(name: str, index: int, tensor: Tensor | None, stored: torch.dtype | None = None) -> None:
        if tensor is not None:
            if name not in stacks:
                stacks[name] = torch.zeros(count, *tensor.shape, dtype=stored or tensor.dtype, device=device)
            stacks[name][index] = tensor

    for index, (weight, bias) in enumerate(matrices):
        packed, scales = pack_weight(weight, quantization, device, dtype)
        put("weights", index, packed, dtype if scales is None else None)
        put("scales", index, scales)
        put("biases", index, bias, torch.float32)

    kind: Format
    if isinstance(weight, Mxfp4):
        kind, outputs, inputs = "mxfp4", len(weight.codes), 2 * weight.codes.shape[1]
    else:
        kind, (outputs, inputs) = quantization or "plain", weight.shape
    biases = stacks.get("biases")
    return DeviceLinear(
        inputs, outputs // 2 if activation.gated else outputs, activation, kind,
        stacks["weights"], stacks.get("scales"), biases, None if biases is None else biases[0].to(dtype),
    )  # fmt: skip
