"""Packed weights of every kind on the CPU and Triton back ends, against the reference."""

from dataclasses import replace

import pytest
import torch

from tailrace.kernels.interface import Deferred, Experts, Matrix, Transform
from tailrace.kernels.reference import ReferenceKernels
from tests.kernels.backends import assert_near, kernels_for
from tests.kernels.operands import ACTIVATIONS, CPU, PACKED_TYPES, matrix, packed, sliced

GATED = ACTIVATIONS[1]
ROUNDED = 1.5e-2  # a back end may round the activations to 8 bits; the reference does not


def width_for(kind):
    """With a short last group, where the type allows one."""
    return 512 if kind.endswith("_K") else 160 if kind.startswith(("Q", "MX")) else 200


@pytest.mark.parametrize("kind", PACKED_TYPES)
def test_a_table_gives_back_its_values_to_the_bit(both, kind):
    table = replace(packed(kind, 70, width_for(kind)), transform=Transform())
    ids = torch.tensor([69, 0, 33, 33, 16], dtype=torch.int32)
    assert torch.equal(*both(lambda k: k.embed(k.pack([Matrix(table)]), ids, 2.0)))


@pytest.mark.parametrize("kind", PACKED_TYPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, ROUNDED)])
def test_product(both, kind, dtype, tolerance):
    x, weight = sliced(19, width_for(kind)), Matrix(packed(kind, 70, width_for(kind)), torch.randn(70))
    assert_near(*both(lambda k: k.linear(x, k.pack([weight], GATED)), dtype), tolerance)


@pytest.mark.parametrize("kind", PACKED_TYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_on_the_cpu_is_the_same_in_any_batch(kind, dtype):
    kernels, weight = kernels_for("cpu", dtype), Matrix(packed(kind, 40, width_for(kind)))
    x, linear, reference = (
        torch.randn(290, width_for(kind)),
        kernels.pack([weight]),
        ReferenceKernels(CPU, dtype),
    )
    whole = kernels.linear(x, linear)
    assert_near(whole, reference.linear(x, reference.pack([weight])), ROUNDED)
    for rows in range(1, 19):
        assert torch.equal(kernels.linear(x[-rows:], linear), whole[-rows:])


@pytest.mark.parametrize("activation", ACTIVATIONS[:3], ids=lambda activation: activation.kind)
@pytest.mark.parametrize(
    "kinds", [("Q4_K",) * 3, ("Q4_K", "Q4_K", "Q6_K"), ("GPTQ", "GPTQ", None), (None,) * 3], ids=str
)
def test_bands_mix_freely(both, kinds, activation):
    bands = [
        packed(kind, rows, 256) if kind else matrix(rows, 256).weight
        for kind, rows in zip(kinds, (45, 7, 38), strict=True)
    ]
    bands[0] = Deferred((45, 256), bands[0].__getitem__)
    x, weight = sliced(5, 256), Matrix(bands, torch.randn(90))
    assert_near(*both(lambda k: k.linear(x, k.pack([weight], activation))))


@pytest.mark.parametrize("kinds", [("MXFP4", "MXFP4"), ("GPTQ", "Q4_0")], ids=str)
@pytest.mark.parametrize("rows", [1, 23])
def test_experts_each_have_their_own_transform(both, kinds, rows):
    up = [Matrix([packed(kind, 64, 160) for kind in kinds], torch.randn(128)) for _ in range(5)]
    down = [Matrix(packed(kinds[0], 45, 64)) for _ in range(5)]
    x, logits = sliced(rows, 160), sliced(rows, 5)
    assert_near(
        *both(
            lambda k: k.experts(x, logits, Experts(k.pack(up, GATED, count=5), k.pack(down, count=5), 5, 2))
        )
    )


def test_experts_of_different_types_are_refused():
    with pytest.raises(ValueError, match="quantized in the same way"):
        kernels_for("cpu", torch.float32).pack(
            [Matrix(packed(kind, 8, 32)) for kind in ("Q4_0", "Q8_0")], count=2
        )


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.02), ("int4", 0.15)])
def test_smoothing_keeps_an_outlier_channel_from_drowning_the_others(both, quantization, tolerance):
    sizes = torch.ones(150).index_fill(0, torch.tensor([3, 70, 149]), 300)
    x, weight = torch.randn(9, 150) * sizes, torch.randn(70, 150) / sizes
    actual, expected = both(
        lambda k: k.linear(x, k.pack([Matrix(weight, None, sizes)], quantization=quantization))
    )
    assert_near(actual, expected, ROUNDED)
    assert_near(actual, x @ weight.T, tolerance)
