"""The paths that only a GPU's own tile sizes reach."""

from functools import partial

import pytest
import torch

from tailrace.kernels.interface import IDENTITY, Activation, DeltaNet, Experts, Linear, SamplingBatch
from tailrace.server.engine.startup.self_check import (
    deviation,
    noise,
    pack_noise,
    ragged_batch,
    try_experts,
    try_linear,
)
from tests.kernels.operands import PACKED_TYPES

GATED = Activation("silu", gated=True)


@pytest.mark.parametrize("storage", ["int8", "int4", PACKED_TYPES["MXFP4"]])
@pytest.mark.parametrize(("inputs", "rows"), [(1632, 20), (96, 1160)], ids=["split inputs", "two bands"])
def test_packed_matmul(kernels, storage, inputs, rows):
    assert deviation(kernels, partial(try_linear, Linear(inputs, 70, GATED), storage, rows)) < 3e-3


@pytest.mark.parametrize("rows", [40, 600])
def test_experts_with_several_tiles_each(kernels, rows):
    experts = Experts(Linear(72, 20, GATED), Linear(20, 72, IDENTITY), count=3, top_k=2)
    assert deviation(kernels, partial(try_experts, experts, None, rows)) < 3e-3


def test_a_row_of_nan_harms_no_other_in_experts(kernels):
    up, down = (pack_noise(kernels, Linear(16, 16, IDENTITY), None, 5) for _ in range(2))
    x, logits = noise(kernels, 4, 16), noise(kernels, 4, 5)
    clean = kernels.experts(x, logits, Experts(up, down, 5, 2))
    x[0] = logits[0] = torch.nan
    assert torch.equal(kernels.experts(x, logits, Experts(up, down, 5, 2))[1:], clean[1:])


def test_delta_rule_keeps_the_sequences_of_a_chunk_apart(kernels):
    """Equal keys and no decay are the worst case for the inverse. The neighbours on both sides are NaN."""
    kernels.dtype = torch.float32
    layer = DeltaNet(1, 2, 16, 40, torch.ones(4, 112), torch.tensor([0.0, 16.0]), torch.zeros(2))
    batch = ragged_batch([range(11), range(90), range(10)], [[1], [0, 0, 2], [3]], kernels.device)

    def trial(candidate):
        x = noise(candidate, len(batch.tokens), 116)
        x[:, :32], x[:, 112:114] = 1.0, 3.0
        x[:11] = x[101:] = torch.nan
        return candidate.delta_net(x, layer, candidate.new_state(layer, 4), batch)[11:101]

    assert deviation(kernels, trial) < 1e-4


def test_sampling_a_large_flat_vocabulary(kernels):
    """Here the filters keep more logits than one block holds."""
    top_k, top_p = torch.tensor([[0, 0, 3000, 100, 70], [0.05, 0.3, 0.1, 0.5, 1]])
    ones, limits = torch.ones(5), torch.full((5,), 6001, dtype=torch.int32)
    batch = SamplingBatch(ones, top_k.int(), top_p, ones * 0, torch.arange(5) * 3**33, limits)

    def trial(candidate):
        return candidate.sample(torch.randn(5, 6001) * 0.3, batch)[:, None]

    assert deviation(kernels, trial) == 0
