"""Norms and activations."""

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import Activation, Norm


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    runs = x.float().unflatten(-1, (-1, len(norm.weight)))
    if norm.centered:
        runs = runs - runs.mean(-1, keepdim=True)
    runs = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    return (runs if norm.bias is None else runs + norm.bias).flatten(-2)


def activate(x: Tensor, activation: Activation) -> Tensor:
    limit = activation.limit
    x, up = x.chunk(2, dim=-1) if activation.gated else (x, x.new_ones(()))
    match activation.kind:
        case "silu":
            x = functional.silu(x)
        case "gelu":
            x = functional.gelu(x)
        case "gelu_tanh":
            x = functional.gelu(x, approximate="tanh")
        case "relu":
            x = x.relu()
        case "sigmoid":
            x = x.sigmoid()
        case "tanh":
            x = x.tanh()
        case "soft_cap":
            x = limit * torch.tanh(x / limit)
        case "clamped_swiglu":
            x, up = x.clamp(max=limit), up.clamp(-limit, limit) + 1
            x = x * torch.sigmoid(1.702 * x)
    return x * up
