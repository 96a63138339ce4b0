"""Fits adapters to a model: their updates are cut and fused as the weights that they belong to are."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import prod

import torch

from tailrace.kernels.interface.lora import LowRank
from tailrace.models.adapter import Adapter
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.errors import CheckpointError
from tailrace.models.model import Model
from tailrace.models.spec import ExpertsSpec, ModelSpec, PoolingSpec, find
from tailrace.models.weights import Projection, Weight


def read_adapters(folders: Sequence[tuple[str, str]], checkpoint: Checkpoint) -> list[Adapter]:
    """Takes names with their folders. Needs none of the model's weights, so a refusal comes at once."""
    if folders and isinstance(checkpoint.spec.head, PoolingSpec):
        raise CheckpointError("Adapters are not supported on an embedder or classifier; merge them into it.")
    adapters = [Adapter(name, folder) for name, folder in folders]
    for adapter in adapters:
        _check_fit(adapter, checkpoint)
    return adapters


def with_adapters(model: Model, adapters: Sequence[Adapter]) -> Model:
    loras = {
        projection: model.kernels.pack_lora(
            [_fused_update(projection, adapter) for adapter in adapters], projection.activation.gated
        )
        for projection in _adaptable(model.spec)
        if any(band.name in adapter.updates for band in projection.matrices[0].bands for adapter in adapters)
    }
    digests = tuple(adapter.digest() for adapter in adapters)
    return replace(model, parameters=replace(model.parameters, loras=loras), adapter_digests=digests)


def _adaptable(spec: ModelSpec) -> list[Projection]:
    """All that a stack multiplies by, apart from routed experts."""
    stacks = [stack for stack in (spec.encoder, spec.stack) if stack]
    parts = tuple(
        (
            stack.layers,
            stack.widen,
            stack.narrow,
            stack.layer_embeddings and stack.layer_embeddings.projection,
        )
        for stack in stacks
    )
    routed = {projection for experts in find(spec, ExpertsSpec) for projection in (experts.up, experts.down)}
    return [projection for projection in find(parts, Projection) if projection not in routed]


def _check_fit(adapter: Adapter, checkpoint: Checkpoint) -> None:
    spec, base = checkpoint.spec, adapter.config.get("base_model_name_or_path")
    foreign = f"was made for another model{f' ({base})' if base else ''}:"
    bands = {
        band.name: band
        for projection in _adaptable(spec)
        for band in projection.matrices[0].bands
        if band.name
    }
    others = {weight.name for weight in find(spec, Weight)} | {"lm_head.weight"}
    for name, (down, up) in adapter.updates.items():
        module = name.removesuffix(".weight")
        if name in bands and (selection := bands[name].selection()):
            shape, own = (
                bands[name].stored_shape[:: -1 if selection.transposed else 1],
                (len(up), down.shape[1]),
            )
            if own != shape:
                raise adapter.refusal(f"{foreign} its {module} has the shape {list(own)}, not {list(shape)}")
        elif name in others or ".experts." in name:
            raise adapter.refusal(
                f"changes {module}, but embeddings, output heads and routed experts cannot be adapted"
            )
        elif name not in checkpoint.tensors.entries:  # or else the model stores it and never uses it
            raise adapter.refusal(f"{foreign} this one has no {module}")

    # A shallower model of the same width would pass all of the above.
    kinds = {re.sub(r"\d+", "", name) for name in adapter.updates}
    for name in bands:
        module = name.removesuffix(".weight")
        if name not in adapter.updates and re.sub(r"\d+", "", name) in kinds and adapter.targets(module):
            raise adapter.refusal(f"{foreign} it has nothing for {module}")


def _fused_update(projection: Projection, adapter: Adapter) -> LowRank:
    """Bands that are cut from one stored matrix share its ranks."""
    bands = projection.matrices[0].bands
    updates = {band.name: adapter.updates[band.name] for band in bands if band.name in adapter.updates}
    downs: dict[str | None, torch.Tensor] = {None: torch.zeros(0, bands[0].shape[-1])}
    rows = []
    for band in bands:
        ups = {name: torch.zeros(prod(band.shape[:-1]), len(down)) for name, (down, _) in updates.items()}
        if band.name in updates and (selection := band.selection()):
            down, up = updates[band.name]
            downs[band.name], ups[band.name] = down[:, selection.inputs], up[selection.outputs]
        rows.append(torch.cat([torch.zeros(prod(band.shape[:-1]), 0), *ups.values()], dim=1))
    return LowRank(torch.cat(list(downs.values())), torch.cat(rows))
