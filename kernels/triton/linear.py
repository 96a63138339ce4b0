"""The operations that read weights."""

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import Linear
from tailrace.kernels.triton.gpu import Gpu, unrounded_product
from tailrace.kernels.triton.matmul import multiply
from tailrace.kernels.triton.pointwise import finish, gather
from tailrace.kernels.triton.weights import DeviceLinear


def embed(gpu: Gpu, table: Linear, ids: Tensor, scale: float) -> Tensor:
    assert isinstance(table, DeviceLinear) and table.format == "plain"
    return gather(gpu, table.weights[0], ids, scale, torch.float32)


def project(gpu: Gpu, x: Tensor, linear: Linear, float32: bool) -> Tensor:
    assert isinstance(linear, DeviceLinear)
    dtype, bias = torch.float32 if float32 else x.dtype, None
    if linear.format != "plain":
        terms = multiply(gpu, x, linear, dtype)
    elif float32:
        terms, bias = unrounded_product(x, linear.weights[0])[None], linear.biases
    else:
        terms = functional.linear(x, linear.weights[0], linear.narrow_bias)[None]
    return finish(gpu, terms, bias, linear.activation, dtype)
