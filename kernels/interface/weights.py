"""Weights as a back end is given them, before it packs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from tailrace.kernels.interface.packed import Packed

Quantization = Literal["int8", "int4"]


@dataclass(frozen=True)
class Deferred:
    """Rows that are converted when a back end asks for them: a few at a time, and on any thread.

    So codes go from the file to their place through the processor's cache, and are never in memory twice.
    """

    shape: tuple[int, int]  # outputs, inputs
    convert: Callable[[slice], Tensor | Packed]  # the slice has a start and a stop, inside the shape

    def __getitem__(self, rows: slice) -> Tensor | Packed:
        return self.convert(slice(*rows.indices(self.shape[0])[:2]))


Band = Tensor | Packed | Deferred  # [outputs, inputs]: some rows of a matrix, all stored in one way


class Matrix(NamedTuple):
    """A weight as the loader reads it: on the CPU, in any float type or packed, with any strides."""

    weight: Band | Sequence[Band]  # the bands of a fused projection may each have their own type
    bias: Tensor | None = None
    # Float32 [inputs]. Quantization multiplies the weight's columns by these, and divides the activations'.
    smoothing: Tensor | None = None
