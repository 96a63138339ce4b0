"""How weights lie on the device."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from tailrace.kernels.interface import Activation, Linear, Matrix, Packed, Quantization, Transform
from tailrace.kernels.interface.packed import Field, Scheme, planes
from tailrace.kernels.interface.parts import Part, parts_of, stack_transforms
from tailrace.kernels.triton.gpu import Gpu

STEP = 128  # columns of a packed matrix that are read together
SLICE_VALUES = 2**24  # which bounds the memory that loading needs


class DevicePart(NamedTuple):
    """Each tensor is [count, steps, outputs, what a step holds], so that a tile is one run of memory.

    Floats are one step. So are a scale for each output and the bias. A field whose numbers each
    span several steps has that many times fewer.
    """

    scheme: Scheme | None
    outputs: int
    tensors: dict[str, Tensor]  # by the name of the kernels' parameter
    transform: Transform  # with a row for each matrix


@dataclass(frozen=True)
class DeviceLinear(Linear):
    parts: list[DevicePart]
    narrow_bias: Tensor | None  # the first bias in the type of the weights, as cuBLAS wants it

    @property
    def floats(self) -> Tensor | None:
        """The first matrix, if none of it is packed."""
        return None if any(part.scheme for part in self.parts) else self.parts[0].tensors["weights"][0, 0]


def parameter_for(field: Field) -> str:
    return f"{field.name}_multipliers" if field.dtype == torch.int8 else f"{field.name}s"


def stored_span(field: Field) -> int:
    """Numbers are repeated where their groups would straddle steps."""
    return gcd(field.span, STEP) if field.span % STEP else field.span


def thread_share(gpu: Gpu, bits: int) -> int:
    """A row's codes are dealt to four threads in turn, this many columns at a time."""
    return 2 if gpu.generation == 9 else 32 // planes(bits)[0][0]


def in_steps(columns: Tensor, size: int) -> Tensor:
    """[outputs, columns] to [steps, outputs, size], padded with zeros."""
    return functional.pad(columns, (0, -columns.shape[1] % size)).unflatten(1, (-1, size)).transpose(0, 1)


def lay_out(gpu: Gpu, weight: Tensor | Packed, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {"weights": weight.to(device, dtype)[None]}
    # Each thread's codes lie side by side, so that it fetches them at once and without bank conflicts.
    codes = in_steps(weight.codes.view(torch.uint8).to(device), STEP)
    codes = codes.unflatten(2, (-1, 4, thread_share(gpu, weight.bits))).transpose(2, 3).flatten(2)
    tensors = {}
    for name, (bits, lowest) in zip(("weights", "high_bits"), planes(weight.bits), strict=False):
        plane = codes >> lowest & 2**bits - 1
        for shift in (
            shift for shift in (1, 2, 4) if shift >= bits
        ):  # neighbours share a byte, the first lowest
            plane = plane[..., ::2] | plane[..., 1::2] << shift
        tensors[name] = plane
    if weight.codes.dtype == torch.int8:
        tensors["weights"] = tensors["weights"].view(torch.int8)
    if not weight.scheme.fields:
        return tensors | {"output_scales": weight.scales.floats.to(device, torch.float32)[None]}
    for field, numbers in weight.fields().items():
        span = stored_span(field)
        numbers = numbers.to(device).repeat_interleave(field.span // span, dim=1)
        tensors[parameter_for(field)] = in_steps(
            numbers[:, : cdiv(weight.shape[1], span)], max(STEP // span, 1)
        )
    return tensors


def pack(
    gpu: Gpu,
    matrices: Iterable[Matrix],
    activation: Activation,
    quantization: Quantization | None,
    count: int,
    device: torch.device,
    dtype: torch.dtype,
) -> DeviceLinear:
    def put(target: DevicePart, index: int, first: int, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            steps, rows, size = tensor.shape
            if name not in target.tensors:
                target.tensors[name] = tensor.new_zeros(count, steps, target.outputs, size)
            target.tensors[name][index, :, first : first + rows] = tensor

    def fill(target: DevicePart, index: int, part: Part) -> None:
        first, at_once = 0, max(SLICE_VALUES // part.inputs, 1)
        for band in part.bands:
            for start in range(0, band.shape[0], at_once):
                put(target, index, first + start, lay_out(gpu, band[start : start + at_once], device, dtype))
            first += band.shape[0]
        if part.bias is not None:
            put(target, index, 0, {"biases": part.bias.to(device, torch.float32)[None, :, None]})

    transforms = []
    for index, parts in enumerate(parts_of(matrices, quantization, device)):
        if index == 0:
            stored = [DevicePart(part.scheme, part.outputs, {}, part.transform) for part in parts]
        transforms.append([part.transform for part in parts])
        for target, part in zip(stored, parts, strict=True):
            fill(target, index, part)
    inputs, outputs = parts[0].inputs, sum(part.outputs for part in parts) // (2 if activation.gated else 1)
    stored = [
        part._replace(transform=stack_transforms(own, inputs, device))
        for part, *own in zip(stored, *transforms, strict=True)
    ]
    biases = stored[0].tensors.get("biases")
    return DeviceLinear(
        inputs, outputs, activation, stored, None if biases is None else biases[0].flatten().to(dtype)
    )
