"""The one decoder: it runs whatever a spec describes, in kernel operations and column slices alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from tailrace.kernels.interface import Activation, Attention, Batch, DeltaNet, Experts, Kernels, Linear, Norm
from tailrace.models.spec import (
    AttentionSpec,
    Block,
    DeltaNetSpec,
    ExpertsSpec,
    LayerInputSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Parallel,
    find,
)
from tailrace.models.weights import Projection

SIGMOID = Activation("sigmoid")
SILU = Activation("silu")


class CacheGroup(NamedTuple):
    """Layers that share one page table."""

    window: int | None
    recurrent: bool
    page_bytes: int  # over all the group's layers


@dataclass(frozen=True, eq=False)
class Decoder:
    """A spec, and the loaded form of each of its parts."""

    spec: ModelSpec
    kernels: Kernels
    linears: dict[Projection, Linear]
    norms: dict[NormSpec, Norm]
    layers: list[Attention | DeltaNet]  # each layer's mixer
    expert_scales: dict[ExpertsSpec, Tensor]
    layer_scales: dict[LayerSpec, float]
    all_reduce: Callable[[Tensor], object] | None

    @cached_property
    def experts(self) -> dict[ExpertsSpec, Experts]:
        return {
            part: Experts(
                self.linears[part.up],
                self.linears[part.down],
                len(part.up.matrices),
                part.top_k,
                part.renormalize,
                self.expert_scales.get(part),
            )
            for part in find(self.spec, ExpertsSpec)
        }

    @cached_property
    def cache_groups(self) -> list[CacheGroup]:
        groups: dict[int, CacheGroup] = {}
        for layer in self.layers:
            if isinstance(layer, DeltaNet):
                window, size = None, self.kernels.new_state(layer, 1).nbytes
            else:
                window, size = layer.window, self.kernels.page_bytes(layer) if layer.stores else 0
            size += groups[layer.group].page_bytes if layer.group in groups else 0
            groups[layer.group] = CacheGroup(window, isinstance(layer, DeltaNet), size)
        return list(groups.values())

    def new_caches(self, pages_per_group: Sequence[int]) -> list[Tensor]:
        """One per layer. A layer that borrows another's keys and values gets the same tensor."""
        caches: list[Tensor] = []
        for spec, layer in zip(self.spec.layers, self.layers, strict=True):
            if isinstance(spec.mixer, AttentionSpec) and spec.mixer.borrows_from is not None:
                caches.append(caches[spec.mixer.borrows_from])
            elif isinstance(layer, Attention):
                caches.append(self.kernels.new_cache(layer, pages_per_group[layer.group]))
            else:
                caches.append(self.kernels.new_state(layer, pages_per_group[layer.group]))
        return caches

    @cached_property
    def late_block(self) -> Block | None:
        """The last MLP feeds no cache, so it runs only on rows that get logits."""
        last = self.spec.layers[-1]
        plain = isinstance(last.blocks[-1].body, MlpSpec | ExpertsSpec) and not last.scale
        # A sharded MLP needs every rank, and only the first computes logits.
        return last.blocks[-1] if plain and not self.all_reduce else None

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """Fills the caches, and returns the residual that `logits` goes on from."""
        step = _Step(self)
        step.embed(batch)
        for spec, mixer, cache in zip(self.spec.layers, self.layers, caches, strict=True):
            step.layer(spec, mixer, cache)
        return step.read(None)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        step = _Step(self)
        step.residual = self.kernels.take(hidden, rows)
        if self.late_block:
            step.add_block(self.late_block)
        x = step.read(self.spec.final_norm)
        if self.spec.narrow:
            x = step.linear(x, self.spec.narrow)
        return step.linear(x, self.spec.head, float32=True)


class _Step:
    """One pass through the model. A block's update waits, so that the next norm can add it for free."""

    def __init__(self, decoder: Decoder):
        self.decoder, self.kernels = decoder, decoder.kernels
        self.residual: Tensor
        self.update: Tensor | None = None

    def embed(self, batch: Batch) -> None:
        spec, kernels, linears = self.decoder.spec, self.kernels, self.decoder.linears
        x = kernels.embed(linears[spec.embedding], batch.tokens, spec.embedding_scale)
        if spec.widen:
            x = self.linear(x, spec.widen, float32=True)
        if spec.positions:
            x = kernels.add(x, kernels.embed(linears[spec.positions], batch.positions))
        if extra := spec.layer_embeddings:
            projected = self.norm(self.linear(x, extra.projection), extra.norm)
            looked_up = kernels.embed(linears[extra.table], batch.tokens, extra.scale)
            self.layer_inputs = kernels.add(projected, looked_up, 0.5**0.5, 0.5**0.5)
        self.batch, self.residual = batch, x

    def layer(self, spec: LayerSpec, mixer: Attention | DeltaNet, cache: Tensor) -> None:
        self.mixer, self.cache = mixer, cache
        for block in spec.blocks:
            if block is not self.decoder.late_block:
                self.add_block(block)
        if spec.scale:
            self.settle(self.decoder.layer_scales[spec])

    def add_block(self, block: Block) -> None:
        self.update = self.block(block)
        if block.norm_sum:
            self.residual = self.norm(self.read(None), block.norm_sum)

    def read(self, norm: NormSpec | None) -> Tensor:
        """The residual with every update in it, through a norm if there is one."""
        if norm is None:
            self.settle()
            return self.residual
        update, self.update = self.update, None
        return self.kernels.add_norm(
            self.residual, update, self.decoder.norms[norm], self.decoder.spec.update_scale
        )

    def settle(self, scale: float = 1.0) -> None:
        if self.update is not None:
            self.residual = self.kernels.add(
                self.residual, self.update, scale, scale * self.decoder.spec.update_scale
            )
            self.update = None

    def block(self, block: Block) -> Tensor:
        match body := block.body:
            case Parallel():
                y = self.kernels.add(self.block(body.first), self.block(body.second))
            case AttentionSpec():
                y = self.sum_ranks(self.attention(self.read(block.norm_before), body))
            case DeltaNetSpec():
                y = self.sum_ranks(self.delta_net(self.read(block.norm_before), body))
            case MlpSpec():
                y = self.sum_ranks(self.mlp(self.read(block.norm_before), body))
            case ExpertsSpec():
                y = self.sum_ranks(self.experts(self.read(block.norm_before), body))
            case LayerInputSpec():
                gate = self.linear(self.read(block.norm_before), body.gate)
                y = self.linear(
                    self.kernels.gate(self.layer_inputs[:, body.columns], gate, body.activation), body.output
                )
        return self.norm(y, block.norm_after) if block.norm_after else y

    def attention(self, x: Tensor, spec: AttentionSpec) -> Tensor:
        assert isinstance(self.mixer, Attention)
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
        y = self.kernels.attention(qkv, self.mixer, self.cache, self.batch)
        return self.linear(self.kernels.gate(y, gate, SIGMOID) if spec.gated else y, spec.output)

    def delta_net(self, x: Tensor, spec: DeltaNetSpec) -> Tensor:
        assert isinstance(self.mixer, DeltaNet)
        x, width = self.linear(x, spec.input), spec.value_heads * spec.value_size
        y = self.kernels.delta_net(x[:, width:], self.mixer, self.cache, self.batch)
        return self.linear(self.kernels.gate(self.norm(y, spec.norm), x[:, :width], SILU), spec.output)

    def mlp(self, x: Tensor, spec: MlpSpec) -> Tensor:
        return self.linear(self.linear(x, spec.up), spec.down)

    def experts(self, x: Tensor, spec: ExpertsSpec) -> Tensor:
        routed = self.read(spec.router_norm) if spec.router_norm else x
        y = self.kernels.experts(
            x, self.linear(routed, spec.router, float32=True), self.decoder.experts[spec]
        )
        if spec.shared:
            shared, gate = spec.shared
            y = self.kernels.add(y, self.kernels.gate(self.mlp(x, shared), self.linear(x, gate), SIGMOID))
        return y

    def sum_ranks(self, y: Tensor) -> Tensor:
        if self.decoder.all_reduce:
            self.kernels.on_host(y, self.decoder.all_reduce)
        return y

    def linear(self, x: Tensor, projection: Projection, float32: bool = False) -> Tensor:
        return self.kernels.linear(x, self.decoder.linears[projection], float32)

    def norm(self, x: Tensor, norm: NormSpec) -> Tensor:
        return self.kernels.norm(x, self.decoder.norms[norm])
