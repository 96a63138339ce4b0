"""Quantization that is smoothed by one pass over made-up tokens."""

import pytest
import torch

from tailrace.kernels.cpu import CpuKernels
from tailrace.models.calibration import smoothing
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.loader import load_model
from tests.checkpoints import FAMILIES, reference_logprobs
from tests.models.harness import TOKENS, editing_weights, load, logprobs


def divergence(model, folder):
    expected = reference_logprobs(folder, TOKENS)
    return (expected.exp() * (expected - logprobs(model))).sum(1).mean().item()


def on_cpu(folder, threads=1):
    kernels = CpuKernels(torch.device("cpu"), torch.bfloat16, threads=threads)
    return load_model(Checkpoint(folder), kernels, len(TOKENS), "int8")


def test_large_channels_no_longer_set_the_scales(edited, request):
    folder = edited("llama")
    with editing_weights(folder) as tensors:
        for name, tensor in tensors.items():
            if "layernorm" in name:
                tensor[::9] *= 30
            elif any(part in name for part in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")):
                tensor[:, ::9] /= 30
    smoothed = divergence(load(folder, quantization="int4"), folder)
    request.getfixturevalue("unsmoothed")
    assert smoothed < divergence(load(folder, quantization="int4"), folder) / 3


@pytest.mark.parametrize("family", FAMILIES)
def test_random_weights_have_nothing_to_smooth_and_lose_little_by_it(saved, family, request):
    smoothed = divergence(load(saved(family), quantization="int4"), saved(family))
    request.getfixturevalue("unsmoothed")
    assert smoothed < 1.5 * divergence(load(saved(family), quantization="int4"), saved(family))


def test_the_weights_are_the_same_on_every_start_and_for_any_threads(saved):
    first, second = (logprobs(on_cpu(saved("qwen3_moe"), threads)) for threads in (1, 3))
    assert torch.equal(first, second)


def test_idle_and_broken_channels_get_moderate_scales():
    squares = torch.tensor([0.0, 1.0, 1.0, torch.nan, torch.inf])
    for weight in (torch.ones(2, 5), torch.zeros(2, 5)):
        scales = smoothing(squares, [weight])
        assert scales.min() > 0.5 and scales.max() < 2
