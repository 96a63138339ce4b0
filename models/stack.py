"""Runs whatever stack of layers a spec describes, in kernel operations and column slices alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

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
    Norm,
)
from tailrace.kernels.interface.lora import Lora
from tailrace.models.spec import (
    AttentionSpec,
    Block,
    Body,
    DeltaNetSpec,
    ExpertsSpec,
    LayerInputSpec,
    LayerSpec,
    Mixer,
    MlpSpec,
    NormSpec,
    Parallel,
    StackSpec,
)
from tailrace.models.weights import Projection

SIGMOID = Activation("sigmoid")
SILU = Activation("silu")

Caches = Mapping[Mixer, Tensor]  # an attention without one sees only the rows of its batch


@dataclass(frozen=True, eq=False)
class Parameters:
    """The loaded form of each part of a spec."""

    linears: dict[Projection, Linear]
    norms: dict[NormSpec, Norm]
    mixers: dict[Mixer, Attention | DeltaNet]
    expert_scales: dict[ExpertsSpec, Tensor | None]
    layer_scales: dict[LayerSpec, float]
    all_reduce: Callable[[Tensor], object] | None  # if they are one rank's shard
    loras: dict[Projection, Lora] = field(default_factory=dict)

    @cached_property
    def experts(self) -> dict[ExpertsSpec, Experts]:
        return {
            spec: Experts(
                self.linears[spec.up],
                self.linears[spec.down],
                len(spec.up.matrices),
                spec.top_k,
                spec.renormalize,
                scales,
            )
            for spec, scales in self.expert_scales.items()
        }


@dataclass(frozen=True)
class Stack:
    """One pass over a batch.

    The hidden state is `residual + x`. A block's result stays apart as `x`, so that the next norm can add
    it for free.
    """

    spec: StackSpec
    kernels: Kernels
    parameters: Parameters
    batch: Batch
    caches: Caches

    def forward(self) -> Tensor:
        """Returns the finished hidden states of the rows that the batch names."""
        spec, outputs = self.spec, self.batch.outputs
        x, residual = None, self.embed()
        layer_inputs = self.layer_inputs(residual)
        for layer in spec.layers:
            for block in layer.blocks:
                x, residual = self.block(block, x, residual, layer_inputs)
                if block is spec.last_mixing_block and outputs is not None:  # no other row matters from here
                    x, residual = None, self.kernels.take(self.add(x, residual), outputs)
                    layer_inputs = None if layer_inputs is None else self.kernels.take(layer_inputs, outputs)
            if layer.scale:
                x, residual = None, self.add(x, residual, self.parameters.layer_scales[layer])
        x, _ = self.add_norm(x, residual, spec.final_norm)
        return self.linear(x, spec.narrow) if spec.narrow else x

    def embed(self) -> Tensor:
        spec, kernels, batch, linears = self.spec, self.kernels, self.batch, self.parameters.linears
        x = kernels.embed(linears[spec.embedding], batch.tokens, spec.embedding_scale)
        if spec.widen:
            x = self.linear(x, spec.widen, float32=True)
        if spec.token_types:
            assert batch.token_types is not None
            x = kernels.add(x, kernels.embed(linears[spec.token_types], batch.token_types))
        if spec.positions:
            x = kernels.add(x, kernels.embed(linears[spec.positions], batch.positions))
        return self.norm(x, spec.embedding_norm) if spec.embedding_norm else x

    def layer_inputs(self, embedded: Tensor) -> Tensor | None:
        if not (spec := self.spec.layer_embeddings):
            return None
        projected = self.norm(self.linear(embedded, spec.projection), spec.norm)
        looked_up = self.kernels.embed(self.parameters.linears[spec.table], self.batch.tokens, spec.scale)
        return self.kernels.add(projected, looked_up, 0.5**0.5, 0.5**0.5)

    def block(
        self, block: Block, x: Tensor | None, residual: Tensor, layer_inputs: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor]:
        if isinstance(block.body, Parallel):
            first, residual = self.block(block.body.first, x, residual)
            second, residual = self.block(block.body.second, None, residual)
            assert first is not None and second is not None
            x = self.kernels.add(first, second)
        else:
            x, residual = self.add_norm(x, residual, block.norm_before)
            x = self.body(block.body, x, residual, layer_inputs)
        if block.norm_after:
            x = self.norm(x, block.norm_after)
        if block.norm_sum:
            norm = self.parameters.norms[block.norm_sum]
            return None, self.kernels.add_norm(residual, x, norm, self.spec.update_scale, float32=True)
        return x, residual

    def body(self, spec: Body, x: Tensor, residual: Tensor, layer_inputs: Tensor | None) -> Tensor:
        match spec:
            case AttentionSpec():
                x = self.attention(x, spec)
            case DeltaNetSpec():
                x = self.delta_net(x, spec)
            case MlpSpec():
                x = self.mlp(x, spec)
            case ExpertsSpec():
                x = self.experts(x, residual, spec)
            case LayerInputSpec():  # whole on every rank
                assert layer_inputs is not None
                gate = self.linear(x, spec.gate)
                x = self.kernels.gate(layer_inputs[:, spec.columns], gate, spec.activation)
                return self.linear(x, spec.output)
        if self.parameters.all_reduce:
            self.kernels.on_host(x, self.parameters.all_reduce)
        return x

    def attention(self, x: Tensor, spec: AttentionSpec) -> Tensor:
        mixer = self.parameters.mixers[spec]
        assert isinstance(mixer, Attention)
        qkv = self.linear(x, spec.input)
        if spec.gated:
            width = spec.heads * spec.head_size
            qkv, gate = qkv[:, :-width], qkv[:, -width:]
        if spec.wide_norms:
            normed = []
            for wide in spec.wide_norms:
                (width,) = wide.norm.weight.shape
                normed.append(self.norm(qkv[:, :width], wide.norm)[:, wide.kept])
                qkv = qkv[:, width:]
            qkv = self.kernels.join([*normed, qkv])
        if spec.query_scales:
            width = spec.heads * spec.head_size
            scales = self.kernels.embed(self.parameters.linears[spec.query_scales], self.batch.positions)
            qkv = self.kernels.join([self.kernels.gate(qkv[:, :width], scales, IDENTITY), qkv[:, width:]])
        y = self.kernels.attention(qkv, mixer, self.caches.get(spec), self.batch)
        return self.linear(self.kernels.gate(y, gate, SIGMOID) if spec.gated else y, spec.output)

    def delta_net(self, x: Tensor, spec: DeltaNetSpec) -> Tensor:
        mixer = self.parameters.mixers[spec]
        assert isinstance(mixer, DeltaNet)
        x, width = self.linear(x, spec.input), spec.value_heads * spec.value_size
        y = self.kernels.delta_net(x[:, width:], mixer, self.caches[spec], self.batch)
        return self.linear(self.kernels.gate(self.norm(y, spec.norm), x[:, :width], SILU), spec.output)

    def mlp(self, x: Tensor, spec: MlpSpec) -> Tensor:
        return self.linear(self.linear(x, spec.up), spec.down)

    def experts(self, x: Tensor, residual: Tensor, spec: ExpertsSpec) -> Tensor:
        routed = self.add_norm(None, residual, spec.router_norm)[0] if spec.router_norm else x
        router_logits = self.linear(routed, spec.router, float32=True)
        y = self.kernels.experts(x, router_logits, self.parameters.experts[spec])
        if spec.shared:
            shared, gate = spec.shared
            y = self.kernels.add(y, self.kernels.gate(self.mlp(x, shared), self.linear(x, gate), SIGMOID))
        return y

    def add_norm(self, x: Tensor | None, residual: Tensor, norm: NormSpec | None) -> tuple[Tensor, Tensor]:
        """The hidden state, through the norm if there is one, and as it is."""
        if norm is None:
            residual = self.add(x, residual)
            return residual, residual
        return self.kernels.add_norm(
            residual, x, self.parameters.norms[norm], self.spec.update_scale
        ), residual

    def add(self, x: Tensor | None, residual: Tensor, scale: float = 1.0) -> Tensor:
        return residual if x is None else self.kernels.add(residual, x, scale, scale * self.spec.update_scale)

    def linear(self, x: Tensor, projection: Projection, float32: bool = False) -> Tensor:
        linear, batch = self.parameters.linears[projection], self.batch
        if batch.adapters is None or not (lora := self.parameters.loras.get(projection)):
            return self.kernels.linear(x, linear, float32)
        named = batch.outputs if projection in self.spec.late_projections else None
        return self.kernels.lora_linear(x, linear, lora, batch.adapters, named, float32)

    def norm(self, x: Tensor, norm: NormSpec) -> Tensor:
        return self.kernels.norm(x, self.parameters.norms[norm])
