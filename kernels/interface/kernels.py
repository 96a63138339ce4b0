"""The one interface that every back end implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from tailrace.kernels.interface.lora import Lora, LowRank
from tailrace.kernels.interface.operands import (
    IDENTITY,
    Activation,
    Attention,
    Batch,
    DeltaNet,
    Experts,
    Linear,
    Norm,
    Pooling,
    SamplingBatch,
    Scores,
)
from tailrace.kernels.interface.weights import Matrix, Quantization


class Replay(Protocol):
    def __call__(self, rows: int, named: int | None = None) -> Tensor:
        """Repeats a step on `rows` live rows. The result is valid until the next call.

        From its first `take` or `pool` on, the step has `named` live rows, or else as many as before.
        """


class Kernels(ABC):
    """Activations are [rows, columns], and any input may be a slice of another's columns.

    A result is float32 where its method says so. Otherwise the back end chooses between float32 and
    `dtype`, and every operation accepts both.
    """

    # Whether one recording, made at the largest size, serves every smaller number of rows.
    replays_any_rows = False

    def __init__(self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None):
        self.device = device
        self.dtype = dtype
        self.cache_dtype = cache_dtype or dtype

    def record(self, step: Callable[[], Tensor]) -> Replay:
        """Returns a function that repeats `step` on what its input tensors hold by then.

        `step` may only slice columns and call the operations from `embed` to `on_host`.
        """
        return lambda rows, named=None: step()

    def finish_loading(self) -> None:  # noqa: B027
        """Called once the weights are packed, before the first step."""

    def share_cores(self, engines: int) -> None:  # noqa: B027
        """From now on, so many engines want the CPU's cores at once. No result changes."""

    @abstractmethod
    def pack(
        self,
        matrices: Iterable[Matrix],
        activation: Activation = IDENTITY,
        quantization: Quantization | None = None,
        count: int = 1,
    ) -> Linear:
        """Takes `count` matrices of one shape, one at a time. Packed bands stay as they are."""

    @abstractmethod
    def page_bytes(self, attention: Attention) -> int:
        """What one page of this layer's cache takes."""

    @abstractmethod
    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        """An uninitialised cache, [pages, ...], in the back end's own layout."""

    def new_state(self, layer: DeltaNet, pages: int) -> Tensor:
        return torch.empty(pages, layer.state_size, dtype=torch.float32, device=self.device)

    @abstractmethod
    def embed(self, table: Linear, ids: Tensor, scale: float = 1.0) -> Tensor:
        """Rows of a matrix of one band, without a transform, in float32. A tied head is thus stored once."""

    @abstractmethod
    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """x[rows]."""

    @abstractmethod
    def pool(self, x: Tensor, pooling: Pooling, starts: Tensor, ends: Tensor) -> Tensor:
        """One float32 row for each x[start:end], and zeros for an empty one. The bounds are int32."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts' columns, side by side."""
        return torch.cat(list(parts), dim=1)

    @abstractmethod
    def linear(self, x: Tensor, linear: Linear, float32: bool = False) -> Tensor:
        """activation(x @ weight.T + bias). `float32` asks for a result that was never rounded."""

    @abstractmethod
    def pack_lora(self, updates: Sequence[LowRank], gated: bool) -> Lora:
        """One update for each adapter. `gated` is that of the linear layer's activation."""

    @abstractmethod
    def lora_linear(
        self,
        x: Tensor,
        linear: Linear,
        lora: Lora,
        adapters: Tensor,
        named: Tensor | None,
        float32: bool = False,
    ) -> Tensor:
        """As `linear`, with the weight of each row's adapter: adapters[row], or adapters[named[row]].

        Adapters count from 1, and 0 is none. It is fastest if rows with the same one are neighbours.
        """

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """In float32."""

    @abstractmethod
    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm, scale: float = 1.0, float32: bool = False
    ) -> Tensor:
        """Adds scale * update to the float32 residual in place, and returns the norm of the sum."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        """x_scale * x + y_scale * y, in float32."""

    @abstractmethod
    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        """x * activation(gate). The gate has the columns of x, or one."""

    @abstractmethod
    def attention(self, qkv: Tensor, attention: Attention, cache: Tensor | None, batch: Batch) -> Tensor:
        """Norms, rotates, stores keys and values, and attends. Returns [rows, heads * head_size].

        Every row is stored before any attends, so a sequence may read pages that another fills in the
        same step. Slots that no token has written may hold anything. Without a cache, which a
        bidirectional attention never has, each sequence is a whole text.
        """

    @abstractmethod
    def store(self, kv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> None:
        """Only norms, rotates and stores keys and values: an encoder's, for a cross attention."""

    @abstractmethod
    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        """The weighted sum of down(up(x)) over each row's top experts."""

    @abstractmethod
    def delta_net(self, x: Tensor, layer: DeltaNet, state: Tensor, batch: Batch) -> Tensor:
        """Convolution and gated delta rule. Returns [rows, value_heads * value_size].

        The columns of x are queries, keys, values, write strengths and decays. A sequence reads its state
        from the page of the position before its first row (zeros at position 0), and leaves it in the
        page of its last row. The two may be one page.
        """

    def on_host(self, x: Tensor, update: Callable[[Tensor], object]) -> None:
        """Lets Python change the live rows of x in place in mid-step, as an all-reduce does."""
        update(x)

    @abstractmethod
    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """One int32 token per row: the largest logit / temperature + noise that passes the filters.

        Leaves the logits as they are. The token is inside the vocabulary even if they are all NaN.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        """Log-probabilities of each row's int32 token and of its `top` likeliest."""
