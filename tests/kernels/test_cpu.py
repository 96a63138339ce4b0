"""What only the CPU back end promises: batch invariance, replay, and other instruction sets."""

import os
import platform
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from tailrace.kernels.cpu import CpuKernels
from tailrace.kernels.interface import PAGE_SIZE, Norm
from tests.kernels.operands import ACTIVATIONS, CPU, attention_layer, matrix, ragged_batch


@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [
        (torch.float32, None),
        (torch.bfloat16, None),
        (torch.float16, None),
        (torch.float32, "int8"),
        (torch.float32, "int4"),
    ],
)
def test_a_product_is_the_same_in_any_batch_on_any_number_of_threads(dtype, quantization):
    torch.manual_seed(0)
    one, many = CpuKernels(CPU, dtype), CpuKernels(CPU, dtype, threads=3)
    x, linear = torch.randn(290, 200), one.pack([matrix(90, 200)], ACTIVATIONS[1], quantization)
    whole = many.linear(x, linear)
    for rows in range(1, 19):
        assert torch.equal(one.linear(x[-rows:], linear), whole[-rows:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("window", [None, 100])
def test_attention_is_the_same_whole_chunked_and_over_a_shared_prefix(dtype, window):
    torch.manual_seed(0)
    kernels, layer = CpuKernels(CPU, dtype, threads=2), attention_layer(6, 2, 48, window=window)
    length, shared = 600, 17
    qkv, table = torch.randn(length, 10 * 48), list(range(1, 20))

    def attend(cache, spans, tables):
        rows = torch.cat([qkv[start:end] for start, end in spans])
        return kernels.attention(rows, layer, cache, ragged_batch(spans, tables))

    whole = attend(kernels.new_cache(layer, 40), [(0, length)], [table])
    cache, cuts = kernels.new_cache(layer, 40).fill_(torch.nan), [0, 1, 2, 33, 255, 256, 257, 513, length]
    chunks = [attend(cache, [span], [table]) for span in pairwise(cuts)]
    assert torch.equal(torch.cat(chunks), whole)

    start, forks = shared * PAGE_SIZE, [[*table[:shared], 20 + fork] for fork in range(16)]
    together = attend(cache, [(start, start + 2)] * len(forks), forks)
    assert torch.equal(together, whole[start : start + 2].repeat(len(forks), 1))


def test_a_recording_replays_on_new_inputs_and_fewer_rows():
    torch.manual_seed(0)
    kernels, x, seen = CpuKernels(CPU, torch.float32, threads=2), torch.empty(40, 50), []
    linears, norm = [kernels.pack([matrix(50, 50)]) for _ in range(4)], Norm(torch.randn(50), 1e-5)

    def step(residual):
        residual = kernels.add(residual, residual)
        for linear in linears:
            update = kernels.linear(residual, linear)
            kernels.on_host(update, lambda live: seen.append(len(live.mul_(2))))
            normed = kernels.add_norm(residual, update, norm)
        return normed

    replay = kernels.record(lambda: step(x))
    for rows in (40, 1, 17):
        x.normal_()
        seen.clear()
        assert torch.equal(replay(rows)[:rows], step(x[:rows]))
        assert seen == [rows] * 8


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs AVX2 code")
def test_every_operation_with_avx2_alone():
    features = "+64bit,+sse2,+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    chosen = "not triton and not avx2 and (not test_packed or Q4_K or MXFP4 or FP8)"
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent, "-k", chosen]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
