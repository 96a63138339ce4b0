"""Tensor parallelism: cuts a spec down to one rank's heads and feed-forward columns.

Each cut block yields a partial sum, which the stack all-reduces. Embeddings, norms, routers and the
output head stay whole on every rank.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from tailrace.models.errors import CheckpointError
from tailrace.models.spec import (
    AttentionSpec,
    Block,
    Body,
    DeltaNetSpec,
    ExpertsSpec,
    MlpSpec,
    ModelSpec,
    Parallel,
    StackSpec,
    WideNorm,
)
from tailrace.models.weights import MatrixSpec, Projection, Weight


class Shard(NamedTuple):
    rank: int
    size: int
    all_reduce: Callable[[Tensor], object]  # sums over the ranks, in place


class Share(NamedTuple):
    """One of several equal parts."""

    part: int
    parts: int

    def of(self, weight: Weight, dim: int = 0) -> Weight:
        return weight.then(lambda tensor: tensor.chunk(self.parts, dim)[self.part])

    def span(self, width: int) -> slice:
        return slice(width * self.part // self.parts, width * (self.part + 1) // self.parts)


WHOLE = Share(0, 1)


def shard_spec(spec: ModelSpec, rank: int, size: int) -> ModelSpec:
    share = Share(rank, size)
    return replace(
        spec, stack=_stack(spec.stack, share), encoder=spec.encoder and _stack(spec.encoder, share)
    )


def _stack(spec: StackSpec, share: Share) -> StackSpec:
    layers = (replace(layer, blocks=tuple(_block(b, share) for b in layer.blocks)) for layer in spec.layers)
    return replace(spec, layers=tuple(layers))


def _block(block: Block, share: Share) -> Block:
    return replace(block, body=_body(block.body, share))


def _body(body: Body, share: Share) -> Body:
    match body:
        case AttentionSpec():
            return _attention(body, share)
        case DeltaNetSpec():
            return replace(
                body,
                key_heads=_divide(body.key_heads, "DeltaNet key heads", share),
                value_heads=_divide(body.value_heads, "DeltaNet value heads", share),
                input=_rows(body.input, share),
                output=_columns(body.output, share),
                convolution=tuple(map(share.of, body.convolution)),
                decay_rate=share.of(body.decay_rate),
                decay_bias=share.of(body.decay_bias),
            )
        case MlpSpec():
            return _mlp(body, share)
        case ExpertsSpec():
            experts = _mlp(MlpSpec(body.up, body.down), share)
            shared = body.shared and (_mlp(body.shared[0], share), body.shared[1])
            return replace(body, up=experts.up, down=experts.down, shared=shared)
        case Parallel():
            return Parallel(_block(body.first, share), _block(body.second, share))
    return body


def _attention(spec: AttentionSpec, share: Share) -> AttentionSpec:
    heads = _divide(spec.heads, "attention heads", share)
    # With fewer key-value heads than ranks, neighbouring ranks hold the same one.
    copies = 1 if share.parts % spec.kv_heads else share.parts // spec.kv_heads
    kv_share = Share(share.part // copies, share.parts // copies)
    kv_heads = _divide(spec.kv_heads, "key-value heads", kv_share)
    bands = [share, kv_share, kv_share] if spec.stores else [share]
    wide_norms = None
    if spec.wide_norms:  # these need all heads of the queries and keys, so the cut comes after them
        queries, keys = spec.wide_norms
        wide_norms = (
            WideNorm(queries.norm, share.span(spec.heads * spec.head_size)),
            WideNorm(keys.norm, kv_share.span(spec.kv_heads * spec.head_size)),
        )
        bands[:2] = WHOLE, WHOLE
    return replace(
        spec,
        input=_rows(spec.input, share, bands),
        output=_columns(spec.output, share),
        heads=heads,
        kv_heads=kv_heads,
        source=spec.source and _rows(spec.source, kv_share),
        position_bias=spec.position_bias and share.of(spec.position_bias),
        sinks=spec.sinks and share.of(spec.sinks),
        wide_norms=wide_norms,
    )


def _mlp(spec: MlpSpec, share: Share) -> MlpSpec:
    _divide(spec.down.matrices[0].bands[0].shape[-1], "feed-forward columns", share)
    return MlpSpec(_rows(spec.up, share), _columns(spec.down, share))


def _rows(projection: Projection, share: Share, first_bands: list[Share] | None = None) -> Projection:
    """Takes `share` of each band's rows, unless `first_bands` gives it a share of its own."""
    own = dict(enumerate(first_bands or ()))

    def cut(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
        return tuple(own.get(band, share).of(weight) for band, weight in enumerate(weights))

    matrices = (MatrixSpec(cut(m.bands), cut(m.biases)) for m in projection.matrices)
    return replace(projection, matrices=tuple(matrices))


def _columns(projection: Projection, share: Share) -> Projection:
    """The results are summed over the ranks, so only the first adds the bias."""

    def cut(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
        return tuple(share.of(weight, dim=-1) for weight in weights)

    matrices = (MatrixSpec(cut(m.bands), () if share.part else m.biases) for m in projection.matrices)
    return replace(projection, matrices=tuple(matrices))


def _divide(count: int, what: str, share: Share) -> int:
    if count % share.parts:
        raise CheckpointError(
            f"--tensor-parallel-size {share.parts} does not divide this model's {count} {what}."
        )
    return count // share.parts
