"""The interface, in Triton and cuBLAS. No operation waits for the device."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
import triton
from torch import Tensor

from tailrace.kernels.interface import (
    IDENTITY,
    Activation,
    Attention,
    Batch,
    DeltaNet,
    Experts,
    Kernels,
    Linear,
    Matrix,
    Norm,
    Pooling,
    Quantization,
    Replay,
    SamplingBatch,
    Scores,
)
from tailrace.kernels.interface.lora import Lora, LowRank
from tailrace.kernels.triton import pointwise, sampling, weights
from tailrace.kernels.triton.attention import attend
from tailrace.kernels.triton.attention_plan import Planner
from tailrace.kernels.triton.delta_net import delta_net
from tailrace.kernels.triton.experts import mix_experts
from tailrace.kernels.triton.gpu import INTERPRETER, capture, open_gpu
from tailrace.kernels.triton.linear import embed, project
from tailrace.kernels.triton.lora import lora_linear, pack_lora
from tailrace.kernels.triton.norm import add_norm
from tailrace.kernels.triton.pooling import pool
from tailrace.kernels.triton.rotary import cache_shape, own_pages, rotate_and_store


class TritonKernels(Kernels):
    def __init__(self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None):
        super().__init__(device, dtype, cache_dtype)
        if triton.knobs.runtime.interpret and torch.bfloat16 in (dtype, cache_dtype):
            raise ValueError("Triton's interpreter cannot compute in bfloat16; choose float16 or float32.")
        self.gpu = open_gpu(device) if device.type == "cuda" else INTERPRETER
        self._planner: Planner | None = None  # the last batch's, which its layers share

    def record(self, step: Callable[[], Tensor]) -> Replay:
        """On a GPU this runs `step` once, so its inputs should hold only padding."""

        def planned_step() -> Tensor:
            self._planner = None
            try:
                return step()
            finally:
                self._planner = None

        replay = capture(planned_step) if self.device.type == "cuda" else planned_step
        return lambda rows, named=None: replay()

    def pack(
        self,
        matrices: Iterable[Matrix],
        activation: Activation = IDENTITY,
        quantization: Quantization | None = None,
        count: int = 1,
    ) -> Linear:
        return weights.pack(self.gpu, matrices, activation, quantization, count, self.device, self.dtype)

    def page_bytes(self, attention: Attention) -> int:
        return math.prod(cache_shape(attention, 1)) * self.cache_dtype.itemsize

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        return torch.empty(cache_shape(attention, pages), dtype=self.cache_dtype, device=self.device)

    def embed(self, table: Linear, ids: Tensor, scale: float = 1.0) -> Tensor:
        return embed(self.gpu, table, ids, scale)

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return pointwise.gather(self.gpu, x, rows, 1.0, x.dtype)

    def pool(self, x: Tensor, pooling: Pooling, starts: Tensor, ends: Tensor) -> Tensor:
        return pool(self.gpu, x, pooling, starts, ends)

    def linear(self, x: Tensor, linear: Linear, float32: bool = False) -> Tensor:
        return project(self.gpu, x.to(self.dtype), linear, float32)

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
        return lora_linear(self.gpu, x.to(self.dtype), linear, lora, adapters, named, float32)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return add_norm(self.gpu, x, None, 1.0, norm, torch.float32)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm, scale: float = 1.0, float32: bool = False
    ) -> Tensor:
        return add_norm(self.gpu, residual, update, scale, norm, torch.float32 if float32 else self.dtype)

    def add(self, x: Tensor, y: Tensor, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        return pointwise.add(self.gpu, x, y, x_scale, y_scale)

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return pointwise.gate(self.gpu, x, gate, activation, self.dtype)

    def attention(self, qkv: Tensor, attention: Attention, cache: Tensor | None, batch: Batch) -> Tensor:
        if self._planner is None or self._planner.batch is not batch:
            self._planner = Planner(self.gpu, batch)
        whole = cache is None
        if cache is None:
            attention, batch = replace(attention, group=0), self._planner.with_own_pages
            cache = qkv.new_empty(cache_shape(attention, own_pages(batch)), dtype=self.dtype)
        out = rotate_and_store(self.gpu, qkv, attention, cache, batch, self.dtype)
        attend(self.gpu, out, attention, cache, batch, self._planner, whole)
        return out

    def store(self, kv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> None:
        rotate_and_store(self.gpu, kv, replace(attention, heads=0, stores=True), cache, batch, self.dtype)

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        return mix_experts(self.gpu, x.to(self.dtype), router_logits, experts)

    def delta_net(self, x: Tensor, layer: DeltaNet, state: Tensor, batch: Batch) -> Tensor:
        return delta_net(self.gpu, x, layer, state, batch, self.dtype)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return sampling.sample(self.gpu, logits, batch)

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        return sampling.score(self.gpu, logits, tokens, top)
