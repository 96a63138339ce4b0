"""Linear layers with adapters, against the reference."""

import pytest
import torch

from tailrace.kernels.interface import IDENTITY, Activation, Deferred, Matrix
from tailrace.kernels.interface.lora import LowRank
from tailrace.kernels.interface.quantize import quantize
from tests.kernels.backends import DTYPES, TOLERANCE, assert_near, kernels_for
from tests.kernels.operands import matrix, sliced

INPUTS, BANDS = 141, (44, 20, 24)
SWIGLU = Activation("silu", gated=True)
ADAPTERS = torch.tensor([0, 0, 1, 1, 1, 1, 1, 1, 2, 3, 3, 0, 3, 1, 2, 2, 2, 4, 4], dtype=torch.int32)


def updates():
    """Their bands have these ranks."""
    return [
        LowRank(
            matrix(sum(ranks), INPUTS).weight,
            torch.block_diag(*(torch.randn(rows, rank) / 4 for rows, rank in zip(BANDS, ranks, strict=True))),
        )
        for ranks in ((16, 16, 16), (0, 0, 0), (3, 0, 21), (0, 1, 0))
    ]


@pytest.mark.parametrize(
    ("dtype", "activation", "named"),
    [
        *((dtype, SWIGLU, None) for dtype in DTYPES),
        (torch.float32, IDENTITY, torch.tensor([18, 0, 3, 4, 9], dtype=torch.int32)),
        (torch.float32, Activation("gelu"), None),
    ],
)
def test_each_row_takes_its_adapter(both, dtype, activation, named):
    weight, own = matrix(sum(BANDS), INPUTS), updates()
    x = sliced(len(ADAPTERS if named is None else named), INPUTS)

    def run(kernels):
        lora = kernels.pack_lora(own, activation.gated)
        return kernels.lora_linear(x, kernels.pack([weight], activation), lora, ADAPTERS, named)

    assert_near(*both(run, dtype), TOLERANCE[dtype])


def test_gates_that_are_packed_unlike_what_they_gate(both):
    gates, values = matrix(sum(BANDS), INPUTS).weight.chunk(2)
    packed = Deferred(tuple(gates.shape), lambda rows: quantize(gates[rows], "int8"))
    weight, own, x = Matrix([packed, values]), updates(), sliced(len(ADAPTERS), INPUTS)

    def run(kernels):
        return kernels.lora_linear(
            x, kernels.pack([weight], SWIGLU), kernels.pack_lora(own, True), ADAPTERS, None
        )

    assert_near(*both(run), 2e-2)  # the CPU rounds activations to 8 bits


@pytest.mark.parametrize("dtype", DTYPES)
def test_on_a_cpu_a_row_depends_on_its_own_adapter_alone(dtype):
    kernels, own, x = kernels_for("cpu", dtype), updates(), sliced(len(ADAPTERS), INPUTS)
    linear = kernels.pack([matrix(sum(BANDS), INPUTS)], SWIGLU)
    together = kernels.lora_linear(x, linear, kernels.pack_lora(own, True), ADAPTERS, None)
    for row, adapter in enumerate(ADAPTERS.tolist()):
        if adapter:
            lora = kernels.pack_lora([own[adapter - 1]], True)
            alone = kernels.lora_linear(
                x[row : row + 1], linear, lora, torch.ones(1, dtype=torch.int32), None
            )
        else:
            alone = kernels.linear(x[row : row + 1], linear)
        assert torch.equal(alone[0], together[row])
