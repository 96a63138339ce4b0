"""Quantizes a model while it runs once on made-up tokens, so that each matrix is smoothed for its inputs.

A few channels of the activations are far larger than the rest, whatever the text, and would set the scales
of all. Dividing them, and multiplying the weights' columns alike, keeps the product and shares out the error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from tailrace.kernels.interface import PAGE_SIZE, Attention, Band, Batch, DeltaNet, Experts, Kernels, Linear
from tailrace.models.model import Model
from tailrace.models.spec import PoolingSpec
from tailrace.models.weights import Projection

SEQUENCES = 8  # of one page each. First positions have outliers of their own, which must be seen
FLOOR = 0.1  # of a typical mean square: a channel that these tokens leave idle may not stay so
SAMPLED_ROWS = 512  # of each band of weights

Pack = Callable[[Projection, Tensor | None], Linear]  # takes the mean square of each input


@dataclass(frozen=True)
class Unpacked(Linear):
    projection: Projection


def smoothing(input_squares: Tensor, bands: Sequence[Band]) -> Tensor | None:
    """The fourth root of the ratio of mean squares makes the sum of both roundings' errors least."""
    rows = (band[:SAMPLED_ROWS] for band in bands)
    if not (floats := [part.float() for part in rows if isinstance(part, Tensor)]):
        return None
    return (relative(input_squares) / relative(torch.cat(floats).square().mean(0))) ** 0.25


def relative(squares: Tensor) -> Tensor:
    usable = squares[squares.isfinite() & (squares > 0)]
    return (squares / usable.median()).nan_to_num(1, 1).clamp_min(FLOOR)


class PackingKernels:
    """Packs each matrix when its first input arrives, and leaves all else to the back end."""

    def __init__(self, kernels: Kernels, pack: Pack):
        self._kernels, self._pack = kernels, pack

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def linear(self, x: Tensor, linear: Linear, float32: bool = False) -> Tensor:
        return self._kernels.linear(x, self._packed(linear, x), float32)

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        """Each expert sees too few of the tokens to smooth its second matrix by."""
        packed = replace(experts, up=self._packed(experts.up, x), down=self._packed(experts.down, None))
        return self._kernels.experts(x, router_logits, packed)

    # A back end keeps its caches for good, but takes no memory for those that are never written.
    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        return torch.zeros_like(self._kernels.new_cache(attention, pages))

    def new_state(self, layer: DeltaNet, pages: int) -> Tensor:
        return torch.zeros_like(self._kernels.new_state(layer, pages))

    def _packed(self, linear: Linear, x: Tensor | None) -> Linear:
        if not isinstance(linear, Unpacked):
            return linear
        return self._pack(linear.projection, None if x is None else x.float().square().mean(0).cpu())


def calibration_batch(model: Model, length: int) -> Batch:
    """Ids are drawn by Zipf's law, since vocabularies list their common tokens first."""
    rows, device = SEQUENCES * length, model.kernels.device
    shares = torch.rand(rows, generator=torch.Generator().manual_seed(0))
    sequences, positions = torch.arange(rows) // length, torch.arange(rows) % length
    starts = torch.arange(SEQUENCES + 1) * length
    pages = torch.arange(1, SEQUENCES + 1).repeat(max(len(model.cache_groups), 1), 1)

    def ints(values: Tensor) -> Tensor:
        return values.to(device, torch.int32).contiguous()

    first = min(256, model.spec.vocab_size // 2)  # before it come bytes and control tokens
    return Batch(
        tokens=ints(first * ((model.spec.vocab_size - 1) / first) ** shares),
        positions=ints(positions),
        rotary_rows=ints(positions),
        sequences=ints(sequences),
        starts=ints(starts),
        page_tables=ints(pages[..., None]),
        longest_query=length,
        source_lengths=ints(starts.diff()),
        token_types=ints(0 * positions),
    )


def calibrate(model: Model, unpacked: Sequence[Projection], pack: Pack, max_positions: int) -> None:
    """Calls `pack` for each of the matrices that `model` still lacks, in the order that they are used."""
    stand_ins = {projection: Unpacked(0, 0, projection.activation, projection) for projection in unpacked}
    parameters = replace(model.parameters, linears=model.parameters.linears | stand_ins)
    model = Model(model.spec, cast(Kernels, PackingKernels(model.kernels, pack)), parameters)
    batch = calibration_batch(model, min(PAGE_SIZE, max_positions))
    if isinstance(model.spec.head, PoolingSpec):
        model.forward(batch, {})
        return
    caches = model.new_caches([SEQUENCES + 1] * len(model.cache_groups))
    if model.spec.encoder:
        model.encode(batch, caches)
    hidden = model.forward(batch, caches)
    if model.spec.head in stand_ins:  # without computing its logits, which are large
        pack(model.spec.head, hidden.float().square().mean(0).cpu())
