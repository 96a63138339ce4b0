"""Reads a checkpoint's weights into the form that a back end takes."""

from dataclasses import replace

import torch
from torch import Tensor

from tailrace.kernels.interface import (
    Attention,
    CacheKind,
    DeltaNet,
    Kernels,
    Norm,
    Quantization,
)
from tailrace.models.calibration import calibrate
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.errors import CheckpointError
from tailrace.models.model import Model
from tailrace.models.packing import Packer, Progress, plan_packing, weight_bytes
from tailrace.models.rotary import Rotary
from tailrace.models.sharding import Shard, shard_spec
from tailrace.models.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    Mixer,
    ModelSpec,
    NormSpec,
    find,
    find_mixers,
)
from tailrace.models.stack import Parameters
from tailrace.models.weights import Projection, Weight


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    max_positions: int,
    quantization: Quantization | None = None,
    progress: Progress | None = None,
    shard: Shard | None = None,
    free_bytes: int | None = None,
) -> Model:
    """Refuses at once if this rank's weights need more than `free_bytes`."""
    spec = shard_spec(checkpoint.spec, shard.rank, shard.size) if shard else checkpoint.spec
    plan = plan_packing(spec, quantization)
    needed = weight_bytes(spec, kernels.dtype, quantization)
    if free_bytes is not None and needed > free_bytes:
        raise CheckpointError(
            f"The weights need {needed / 2**30:.2f} GiB but only {free_bytes / 2**30:.2f} GiB of memory is "
            "free; try --quantization int8 or int4, more devices, or a smaller model."
        )

    small = _SmallTensors(checkpoint, spec, kernels.device, max_positions)
    mixers = small.mixers()
    expert_scales = {
        part: small.vector(part.scales) if part.scales else None for part in find(spec, ExpertsSpec)
    }
    layer_scales = {layer: checkpoint.read(layer.scale).item() for layer in spec.stack.layers if layer.scale}
    packer, quantized = Packer(checkpoint, kernels, plan, progress), [key for key in plan if plan[key]]
    linears = packer.pack_all(key for key in plan if not plan[key])
    if spec.embedding not in linears and isinstance(spec.head, Projection):
        linears[spec.embedding] = linears[spec.head]
    all_reduce = shard.all_reduce if shard and shard.size > 1 else None
    parameters = Parameters(linears, small.norms, mixers, expert_scales, layer_scales, all_reduce)
    if quantized:
        calibrate(Model(spec, kernels, parameters), quantized, packer.pack, max_positions)
    return Model(spec, kernels, replace(parameters, linears=linears | packer.pack_all(quantized)))


def load_draft(checkpoint: Checkpoint, model: Model) -> Model:
    """The model at int8. It shares all that int8 leaves as it is, and runs on the same caches.

    It is not smoothed: that would run the kernels beside the step loop.
    """
    planned = plan_packing(replace(model.spec, encoder=None), "int8")
    plan = {projection: kind for projection, kind in planned.items() if kind}
    linears = model.parameters.linears | Packer(checkpoint, model.kernels, plan).pack_all(plan)
    return replace(model, parameters=replace(model.parameters, linears=linears))


class _SmallTensors:
    """Everything that the kernels take as plain float32."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, device: torch.device, max_positions: int):
        self._checkpoint, self._spec, self._device, self._max_positions = (
            checkpoint,
            spec,
            device,
            max_positions,
        )
        self._tables = {rotary: rotary.table(max_positions).to(device) for rotary in set(find(spec, Rotary))}
        self.norms = {
            norm: Norm(
                self.vector(norm.weight),
                norm.eps,
                self.vector(norm.bias) if norm.bias else None,
                norm.centered,
            )
            for norm in find(spec, NormSpec)
        }

    def vector(self, *weights: Weight) -> Tensor:
        return torch.cat([self._checkpoint.read(weight).float() for weight in weights]).to(self._device)

    def mixers(self) -> dict[Mixer, Attention | DeltaNet]:
        """Those with the same kind of cache and the same window form a group, which has one page table."""
        groups: dict[tuple[CacheKind, int | None], int] = {}
        mixers = {}
        for spec in find_mixers(self._spec):
            mixer = self._attention(spec) if isinstance(spec, AttentionSpec) else self._delta_net(spec)
            need = mixer.cache_kind, mixer.window if isinstance(mixer, Attention) else None
            mixers[spec] = replace(mixer, group=groups.setdefault(need, len(groups)))
        return mixers

    def _window(self, spec: AttentionSpec) -> int | None:
        return spec.window if spec.window and spec.window < self._max_positions else None

    def _attention(self, spec: AttentionSpec) -> Attention:
        query_norm, key_norm, value_norm = (
            self.norms[norm] if norm else None for norm in (spec.query_norm, spec.key_norm, spec.value_norm)
        )
        return Attention(
            spec.heads,
            spec.kv_heads,
            spec.head_size,
            spec.scale,
            window=self._window(spec),
            soft_cap=spec.soft_cap,
            sinks=self.vector(spec.sinks) if spec.sinks else None,
            rotary=self._tables[spec.rotary] if spec.rotary else None,
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=value_norm,
            stores=spec.stores,
            mask=spec.mask,
            position_bias=self.vector(spec.position_bias).contiguous() if spec.position_bias else None,
        )

    def _delta_net(self, spec: DeltaNetSpec) -> DeltaNet:
        return DeltaNet(
            spec.key_heads,
            spec.value_heads,
            spec.key_size,
            spec.value_size,
            convolution=self.vector(*spec.convolution).T.contiguous(),
            decay_rate=self.vector(spec.decay_rate),
            decay_bias=self.vector(spec.decay_bias),
        )
