"""The interface, in plain torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tailrace.kernels.interface import (
    IDENTITY,
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    DeltaNet,
    Experts,
    Kernels,
    Linear,
    Matrix,
    Norm,
    Packed,
    Pooling,
    Quantization,
    SamplingBatch,
    Scores,
    Transform,
)
from tailrace.kernels.interface.lora import Lora, LowRank
from tailrace.kernels.interface.quantize import bands_of
from tailrace.kernels.reference import mixers, sampling
from tailrace.kernels.reference.lora import add_lora, pack_lora
from tailrace.kernels.reference.pointwise import activate, normalize


@dataclass(frozen=True)
class PlainLinear(Linear):
    bands: list[list[tuple[Transform, Tensor]]]  # for each matrix
    biases: list[Tensor | None]


def project(x: Tensor, linear: Linear, index: int = 0) -> Tensor:
    assert isinstance(linear, PlainLinear)
    products = [transform(x.float()) @ weight.float().T for transform, weight in linear.bands[index]]
    out, bias = torch.cat(products, dim=1), linear.biases[index]
    return activate(out if bias is None else out + bias, linear.activation)


class ReferenceKernels(Kernels):
    def pack(
        self,
        matrices: Iterable[Matrix],
        activation: Activation = IDENTITY,
        quantization: Quantization | None = None,
        count: int = 1,
    ) -> Linear:
        def plain(band: Tensor | Packed) -> tuple[Transform, Tensor]:
            if isinstance(band, Packed):
                return band.transform, band.dequantize().to(self.device)
            return Transform(), band.to(self.device, self.dtype, copy=True)

        weights, biases = [], []
        for matrix in matrices:
            bands, bias = bands_of(matrix, quantization, self.device), matrix.bias
            weights.append([plain(band[:]) for band in bands])
            biases.append(None if bias is None else bias.to(self.device, torch.float32, copy=True))
        outputs = sum(band.shape[0] for band in bands) // (2 if activation.gated else 1)
        return PlainLinear(bands[0].shape[1], outputs, activation, weights, biases)

    def page_bytes(self, attention: Attention) -> int:
        return self.new_cache(attention, 1).nbytes

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        shape = (pages, PAGE_SIZE, 2, attention.kv_heads, attention.head_size)
        return torch.empty(shape, dtype=self.cache_dtype, device=self.device)

    def embed(self, table: Linear, ids: Tensor, scale: float = 1.0) -> Tensor:
        assert isinstance(table, PlainLinear)
        [(_, weight)] = table.bands[0]
        return weight[ids].float() * scale

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def pool(self, x: Tensor, pooling: Pooling, starts: Tensor, ends: Tensor) -> Tensor:
        return mixers.pool(x, pooling, starts, ends)

    def linear(self, x: Tensor, linear: Linear, float32: bool = False) -> Tensor:
        return project(x, linear)

    def pack_lora(self, updates: Sequence[LowRank], gated: bool) -> Lora:
        return pack_lora(updates, self.device, self.dtype)

    def lora_linear(
        self,
        x: Tensor,
        linear: Linear,
        lora: Lora,
        adapters: Tensor,
        named: Tensor | None,
        float32: bool = False,
    ) -> Tensor:
        products = project(x, replace(linear, activation=IDENTITY))
        return activate(
            add_lora(products, x, lora, adapters if named is None else adapters[named]), linear.activation
        )

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return normalize(x, norm)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm, scale: float = 1.0, float32: bool = False
    ) -> Tensor:
        if update is not None:
            residual.add_(update, alpha=scale)
        return normalize(residual, norm)

    def add(self, x: Tensor, y: Tensor, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        return x_scale * x.float() + y_scale * y.float()

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return x * activate(gate.float(), activation)

    def attention(self, qkv: Tensor, attention: Attention, cache: Tensor | None, batch: Batch) -> Tensor:
        return mixers.attend(qkv, attention, cache, batch)

    def store(self, kv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> None:
        mixers.store(kv, attention, cache, batch)

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        chosen = router_logits.argsort(dim=1, descending=True, stable=True)[:, : experts.top_k]
        weights = router_logits.float().softmax(1).gather(1, chosen)
        if experts.renormalize:
            weights /= weights.sum(1, keepdim=True)
        if experts.scales is not None:
            weights *= experts.scales[chosen]
        out = weights.new_zeros(len(x), experts.down.outputs)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            result = project(project(x[rows], experts.up, expert), experts.down, expert)
            out[rows] += result * weights[rows, ranks, None]
        return out

    def delta_net(self, x: Tensor, layer: DeltaNet, state: Tensor, batch: Batch) -> Tensor:
        return mixers.delta_rule(x, layer, state, batch)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return sampling.sample(logits, batch)

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        return sampling.score(logits, tokens, top)
