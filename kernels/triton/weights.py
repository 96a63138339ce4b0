"""How weights lie on the device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import Activation, Linear, Matrix, Mxfp4, Quantization
from tailrace.kernels.interface.quantize import INT4_GROUP, quantize, widened
from tailrace.kernels.triton.gpu import Gpu

STEP = 128  # columns of a packed matrix that are read together
QUANTIZED_AT_ONCE = 2**24  # elements, which bounds the memory that loading needs

Format = Literal["plain", "int8", "int4", "mxfp4"]


@dataclass(frozen=True)
class DeviceLinear(Linear):
    """Packed weights are [count, steps, outputs, bytes], so that a tile is one run of memory.

    Two 4-bit codes share a byte, the first in its low half.
    """

    format: Format
    weights: Tensor  # plain: [count, outputs, inputs]
    scales: (
        Tensor | None
    )  # int8: [count, outputs, 1]; int4 and MXFP4's exponents: [count, steps, outputs, groups]
    biases: Tensor | None  # float32 [count, outputs]
    narrow_bias: Tensor | None  # the first bias in the type of the weights, as cuBLAS wants it


def in_steps(columns: Tensor, size: int) -> Tensor:
    """[outputs, columns] to [steps, outputs, size], padded with zeros."""
    return functional.pad(columns, (0, -columns.shape[1] % size)).unflatten(1, (-1, size)).transpose(0, 1)


def thread_share(gpu: Gpu, steps: Tensor) -> int:
    """A row's codes are dealt to four threads in turn, this many bytes at a time: on Hopper, two columns."""
    return 2 * steps.shape[-1] // STEP if gpu.generation == 9 else 4


def in_thread_order(gpu: Gpu, steps: Tensor) -> Tensor:
    """Puts each thread's codes side by side, so that it fetches them at once and without bank conflicts."""
    return steps.unflatten(2, (-1, 4, thread_share(gpu, steps))).transpose(2, 3).flatten(2)


def pack_weight(
    weight: Tensor | Mxfp4, quantization: Quantization | None, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    if isinstance(weight, Mxfp4):
        codes, scales = weight.codes.to(device), weight.exponents.to(device)
    elif quantization is None:
        return weight, None
    else:
        slices = weight.split(max(QUANTIZED_AT_ONCE // weight.shape[1], 1))
        pieces = [quantize(rows.to(device), quantization) for rows in slices]
        codes, scales = torch.cat([p.codes for p in pieces]), torch.cat([p.scales.floats for p in pieces])
        if quantization == "int8":
            return in_steps(codes, STEP), scales
        codes, scales = codes[:, ::2] | codes[:, 1::2] << 4, scales.to(dtype)
    return in_steps(codes, STEP // 2), in_steps(scales, STEP // INT4_GROUP)


def pack(
    gpu: Gpu,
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

    for index, (weight, bias) in enumerate(map(widened, matrices)):
        packed, scales = pack_weight(weight, quantization, device, dtype)
        if scales is None:
            put("weights", index, packed, dtype)
        else:
            put("weights", index, in_thread_order(gpu, packed))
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
