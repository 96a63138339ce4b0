"""Low-rank adapters of a linear layer. Each row of a batch takes one of them, or none."""

from typing import NamedTuple

from torch import Tensor


class LowRank(NamedTuple):
    """The weight gains up @ down. Both are float32 and on the CPU, and the rank may be 0."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs before gating, rank]; the bands of a fused matrix have zeros for each other's ranks


class Lora:
    """All adapters of one linear layer, in a layout that is private to the back end that packed them."""
