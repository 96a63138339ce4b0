"""What the operations take. Small parameters are contiguous float32 tensors on the device."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

PAGE_SIZE = 32  # tokens

# Which keys a query sees: its own and earlier ones, all of its text, or all that an encoder stored.
Mask = Literal["causal", "bidirectional", "cross"]
CacheKind = Literal["full", "window", "recurrent", "cross", "none"]
# `mean_sqrt_len` divides the sum by the root of the count. `weighted_mean` weighs the rows 1, 2, 3 and so on.
Pooling = Literal["mean", "mean_sqrt_len", "weighted_mean", "max", "first", "last"]


@dataclass(frozen=True)
class Activation:
    """`soft_cap` is limit * tanh(x / limit). `clamped_swiglu` is gpt-oss's, and always gated."""

    kind: Literal[
        "identity", "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "soft_cap", "clamped_swiglu"
    ]
    gated: bool = False  # the result is f(first half of the outputs) * second half
    limit: float = 0.0


IDENTITY = Activation("identity")


@dataclass(frozen=True)
class Norm:
    """Normalises each run of len(weight) columns, so one type serves whole rows and single heads."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centered: bool = False  # LayerNorm rather than RMSNorm


@dataclass(frozen=True)
class Linear:
    """One matrix, or one per expert, in a layout that is private to the back end that packed it."""

    inputs: int
    outputs: int  # after gating
    activation: Activation


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    group: int = 0  # which of the batch's page tables addresses the cache
    window: int | None = None  # a query sees only keys that are fewer positions away than this
    soft_cap: float | None = None
    sinks: Tensor | None = None  # [heads]: a logit that joins the softmax and has no value
    # [positions, rotated]: cosines, then sines. Column i of a head pairs with i + rotated / 2.
    rotary: Tensor | None = None
    # Per head, before the rotation. RMSNorm without bias.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    stores: bool = True  # if not, the input holds only queries and the cache is already filled
    mask: Mask = "causal"  # a cross attention has no window and no position bias, and never stores
    # [heads, 2 * reach + 1]: a scaled score gains entry reach + clamp(key - query, -reach, reach).
    position_bias: Tensor | None = None

    @property
    def cache_kind(self) -> CacheKind:
        if self.mask == "causal":
            return "window" if self.window else "full"
        return "cross" if self.mask == "cross" else "none"


@dataclass(frozen=True)
class Experts:
    up: Linear
    down: Linear
    count: int
    top_k: int
    renormalize: bool = True  # softmax over the chosen experts rather than over all
    scales: Tensor | None = None  # [count]: multiplies an expert's routing weight


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: Tensor  # [taps, channels] over queries, keys and values; the last tap is the current token
    decay_rate: Tensor  # [value_heads]: exp(A_log)
    decay_bias: Tensor  # [value_heads]
    group: int = 0

    @property
    def cache_kind(self) -> CacheKind:
        return "recurrent"

    @property
    def state_size(self) -> int:
        """Float32 values per page: each head's matrix, and the convolution's past inputs."""
        taps, channels = self.convolution.shape
        return self.value_heads * self.key_size * self.value_size + (taps - 1) * channels


@dataclass(frozen=True)
class Batch:
    """A step's tokens, flat and ragged. All tensors are int32, contiguous and on the device.

    A sequence's rows are adjacent and in order of position. Sequences that share leading pages are
    neighbours, so that a back end can read those pages once. Padding rows come last, with token 0,
    position 0 and sequence -1; padding sequences have no rows. Entries of a page table that a step
    does not need hold 0. A back end may keep what it derives from a batch, so each step that is not a
    replay needs a new one.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    rotary_rows: Tensor  # [rows]: the row of the rotary table; the position, except under LongRoPE
    sequences: Tensor  # [rows]: the sequence that owns the row
    starts: Tensor  # [sequences + 1]: each sequence's first row
    page_tables: Tensor  # [groups, sequences, pages]: entry i holds positions from i * PAGE_SIZE
    longest_query: int  # no sequence has more rows than this
    source_lengths: Tensor | None = None  # [sequences]: how many positions a cross attention sees
    # For the model alone.
    outputs: Tensor | None = None  # the rows whose hidden states are wanted; all by default
    token_types: Tensor | None = None  # [rows]
    adapters: Tensor | None = None  # [rows]: counted from 1, and 0 for none


class SamplingBatch(NamedTuple):
    """One entry per row of logits. The filters apply after temperature, in this order, and keep ties."""

    temperature: Tensor  # float32; 0 takes the first largest logit
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32, of the mass that top-k left
    min_p: Tensor  # float32
    keys: Tensor  # int64: all that the noise depends on, beside the token id
    limits: Tensor  # int32: ids from here up are never sampled
    allowed: Tensor | None = None  # int32 [rows, ceil(vocabulary / 32)]: bit i % 32 of word i // 32


class Scores(NamedTuple):
    chosen: Tensor  # float32 [rows]
    top_ids: Tensor  # int32 [rows, top]: likeliest first, the lower id first in a tie
    top_logprobs: Tensor  # float32 [rows, top]
