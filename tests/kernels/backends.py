"""The back ends under test. Triton runs on the card if there is one, and else in its interpreter."""

from dataclasses import fields, is_dataclass, replace
from functools import cache, partial

import pytest
import torch

from tailrace.kernels.interface import Linear
from tests.kernels.operands import CPU

TRITON_DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
# Of the result's largest value: a few roundings of each type.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
DTYPES = list(TOLERANCE)


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if is_dataclass(value) and not isinstance(value, Linear):  # a back end places what it packs
        return replace(
            value, **{f.name: map_tensors(function, getattr(value, f.name)) for f in fields(value)}
        )
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else items
    return value


class FromHost:
    """Lets a test keep its tensors on the CPU: each call works on copies on the back end's device."""

    device = CPU

    def __init__(self, kernels):
        vars(self)["kernels"] = kernels

    def __setattr__(self, name, value):
        setattr(self.kernels, name, value)

    def __getattr__(self, name):
        found = getattr(self.kernels, name)
        return partial(self._call, found) if callable(found) and name != "pack" else found

    def _call(self, operation, *args, **options):
        pairs = []

        def send(tensor):
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())  # so that a slice stays one
            pairs.append((whole, whole.to(self.kernels.device, copy=True)))
            return pairs[-1][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        result = operation(*map_tensors(send, args), **options)
        for whole, copy in pairs:
            whole.copy_(copy)
        return map_tensors(torch.Tensor.cpu, result)


def triton_kernels(dtype):
    pytest.importorskip("triton")
    if dtype == torch.bfloat16 and TRITON_DEVICE == CPU:
        pytest.skip("Triton's interpreter has no bfloat16")
    from tailrace.kernels.triton import TritonKernels

    return FromHost(TritonKernels(TRITON_DEVICE, dtype))


@cache
def kernels_for(backend, dtype):
    if backend == "triton":
        return triton_kernels(dtype)
    from tailrace.kernels.cpu import CpuKernels

    return CpuKernels(CPU, dtype, threads=2)


def assert_near(actual, expected, tolerance=TOLERANCE[torch.float32]):
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=tolerance * float(expected.abs().max()))
