"""What a model is made of. Specs compare by identity, so that loaded weights can be keyed by them."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import Literal, TypeVar

from tailrace.kernels.interface import Activation, Mask, Pooling
from tailrace.models.rotary import Rotary
from tailrace.models.weights import Projection, Weight

Spec = TypeVar("Spec")


@dataclass(frozen=True, eq=False)
class NormSpec:
    weight: Weight
    eps: float
    bias: Weight | None = None
    centered: bool = False


@dataclass(frozen=True, eq=False)
class WideNorm:
    """A norm over all of a token's query or key heads at once."""

    norm: NormSpec
    kept: slice  # the columns of this rank's heads


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    input: Projection  # bands: queries; keys and values, unless others fill the cache; the gate, if any
    output: Projection
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    mask: Mask = "causal"
    window: int | None = None  # a query sees only keys that are fewer positions away than this
    position_bias: Weight | None = None  # [heads, 2 * reach + 1], by the key's position minus the query's
    rotary: Rotary | None = None
    soft_cap: float | None = None
    sinks: Weight | None = None
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    value_norm: NormSpec | None = None
    wide_norms: tuple[WideNorm, WideNorm] | None = None  # of queries and keys
    query_scales: Projection | None = None  # a table with one factor for each position
    gated: bool = False  # a sigmoid gate multiplies the result
    borrows_from: int | None = None  # the layer whose keys and values this one reads
    source: Projection | None = None  # makes a cross attention's keys and values of the encoder's result

    @property
    def stores(self) -> bool:
        """Whether its input holds keys and values."""
        return self.borrows_from is None and self.source is None


@dataclass(frozen=True, eq=False)
class DeltaNetSpec:
    input: Projection  # bands: gate, queries, keys, values, write strengths, decays
    output: Projection
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: tuple[Weight, ...]  # [channels, taps] for queries, keys and values
    decay_rate: Weight
    decay_bias: Weight
    norm: NormSpec  # per head, before the gate


@dataclass(frozen=True, eq=False)
class MlpSpec:
    up: Projection
    down: Projection


@dataclass(frozen=True, eq=False)
class ExpertsSpec:
    router: Projection
    up: Projection
    down: Projection
    top_k: int
    renormalize: bool = True
    scales: Weight | None = None
    router_norm: NormSpec | None = None  # if set, the router reads the residual through it
    shared: tuple[MlpSpec, Projection] | None = None  # an expert for every token, and its sigmoid gate


@dataclass(frozen=True, eq=False)
class LayerInputSpec:
    """Gates this layer's columns of the per-layer embeddings into the residual."""

    gate: Projection
    output: Projection
    activation: Activation
    columns: slice


@dataclass(frozen=True, eq=False)
class Parallel:
    """The sum of two blocks that read the same residual."""

    first: "Block"
    second: "Block"


Mixer = AttentionSpec | DeltaNetSpec  # the parts that look across tokens
Body = Mixer | MlpSpec | ExpertsSpec | LayerInputSpec | Parallel


@dataclass(frozen=True, eq=False)
class Block:
    """residual = norm_sum(residual + norm_after(body(norm_before(residual))))"""

    body: Body
    norm_before: NormSpec | None = None
    norm_after: NormSpec | None = None
    norm_sum: NormSpec | None = None


@dataclass(frozen=True, eq=False)
class LayerSpec:
    blocks: tuple[Block, ...]
    scale: Weight | None = None  # one number that multiplies the residual after the layer


@dataclass(frozen=True, eq=False)
class LayerEmbeddings:
    """(norm(projection(embedding)) + scale * table[token]) / sqrt(2), with a run of columns per layer."""

    table: Projection
    scale: float
    projection: Projection
    norm: NormSpec


@dataclass(frozen=True, eq=False)
class StackSpec:
    """From tokens to hidden states."""

    embedding: Projection
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None
    embedding_scale: float = 1.0
    update_scale: float = 1.0  # multiplies what each block adds to the residual
    positions: Projection | None = None  # a table of absolute positions
    token_types: Projection | None = None  # a table that tells the two texts of a pair apart
    embedding_norm: NormSpec | None = None
    widen: Projection | None = None  # from and to embeddings that are narrower than the residual
    narrow: Projection | None = None
    layer_embeddings: LayerEmbeddings | None = None

    @cached_property
    def last_mixing_block(self) -> Block:
        """After it, each row depends on itself alone."""
        return [block for block in self.layers[-1].blocks if any(find_mixers(block))][-1]

    @cached_property
    def late_projections(self) -> set[Projection]:
        """Those after the last mixing block."""
        blocks = self.layers[-1].blocks
        return set(find((blocks[blocks.index(self.last_mixing_block) + 1 :], self.narrow), Projection))


@dataclass(frozen=True, eq=False)
class PoolingSpec:
    """The head of an embedder or a classifier: from a text's hidden states to one vector."""

    task: Literal["embed", "classify"]
    modes: tuple[Pooling, ...]  # their results stand side by side
    output_size: int
    layers: tuple[Projection | NormSpec, ...] = ()
    normalized: bool = False  # the last layer gives vectors of length 1
    pools_prompt: bool = True  # whether the instruction that a text begins with is pooled too


@dataclass(frozen=True, eq=False)
class ModelSpec:
    vocab_size: int
    max_positions: int
    stack: StackSpec
    head: Projection | PoolingSpec  # a projection gives a language model's logits
    trained_length: int | None = None  # the default limit, where that is below `max_positions`
    encoder: StackSpec | None = None  # what the cross attentions of `stack` read
    decoder_prompt: tuple[int, ...] = ()  # how each output of an encoder-decoder begins

    @property
    def embedding(self) -> Projection:
        return self.stack.embedding

    @property
    def tied(self) -> bool:
        if isinstance(self.head, PoolingSpec):
            return False
        return self.head.matrices[0].bands[0].name == self.embedding.matrices[0].bands[0].name

    @cached_property
    def rotary_switch(self) -> int | None:
        """Under LongRoPE, the length past which a sequence changes to the long frequencies."""
        return next((rotary.switch for rotary in find(self, Rotary) if rotary.switch), None)


def find_mixers(spec: object) -> Iterator[Mixer]:
    return find(spec, Mixer)  # type: ignore[arg-type]  # `isinstance` takes a union, and `type[...]` does not


def find(spec: object, kind: type[Spec]) -> Iterator[Spec]:
    """Every part of that kind inside a spec, at any depth."""
    if isinstance(spec, kind):
        yield spec
    elif isinstance(spec, tuple):
        for item in spec:
            yield from find(item, kind)
    elif is_dataclass(spec):
        yield from find(tuple(getattr(spec, field) for field in spec.__dataclass_fields__), kind)
