"""The engine on the Triton back end."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction, create_function_from_signature

from tailrace.kernels.interface import IDENTITY, Experts, Linear
from tailrace.kernels.triton import TritonKernels
from tailrace.kernels.triton.gpu import Gpu
from tailrace.server.engine.runner import Runner
from tailrace.server.engine.startup import self_check
from tailrace.server.engine.startup.warm_up import warm_up_every_size
from tailrace.server.messages import EngineError, Request, Sampling
from tests.checkpoints import reference_logprobs, tiny_checkpoint
from tests.engine.driver import mixed_requests, run, start


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


def test_generates_the_tokens_of_transformers(llama):
    """With padding, two steps in flight, a prefix that is read together, and drafts to verify."""
    engine = start(llama, pipelined=True, backend="triton", speculation="ngram", max_num_seqs=2)
    prefix, greedy = torch.randint(3, 200, (260,), generator=torch.manual_seed(0)).tolist(), Sampling(0)
    prompts = [(*prefix, 5), (*prefix, 6, 7)]
    requests = [Request(index, prompt, 5, greedy, logprobs=0) for index, prompt in enumerate(prompts)]
    replies = run(engine, requests)
    predicted = run(engine, [replace(requests[0], prediction=replies[0].tokens)])
    assert predicted.stats.accepted > 0
    for prompt, reply in zip([*prompts, prompts[0]], [replies[0], replies[1], predicted[0]], strict=True):
        expected = reference_logprobs(llama, prompt + reply.tokens)[len(prompt) - 1 : -1].max(1)
        assert list(reply.tokens) == expected.indices.tolist()
        assert [entry.chosen for entry in reply.logprobs] == pytest.approx(expected.values.tolist(), abs=1e-4)


@cache
def binder(kernel):
    """Triton's own function from arguments to what it compiles a separate variant for."""
    compiled = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(compiled.signature, compiled.params, CUDABackend)


@pytest.mark.parametrize(
    ("family", "quantization", "eager"),
    [("gemma4", None, False), ("gpt_oss", "int8", True), ("qwen3_5_moe", "int4", False)],
)
def test_nothing_compiles_after_warm_up(tmp_path, monkeypatch, family, quantization, eager):
    variants = set()

    def note(gpu, kernel, grid, *args, **options):
        variants.add((kernel.fn.__name__, repr(binder(kernel)(*args, DEPENDENT=False, **options)[1:])))
        if kernel.fn.__name__ == "sample_kernel":  # the engine needs valid tokens; nothing else has to run
            args[0].random_(3, 200)
        elif kernel.fn.__name__ == "route_kernel":  # and smoothing needs valid experts
            args[1].zero_()

    monkeypatch.setattr(Gpu, "launch", note)
    monkeypatch.setattr("tailrace.server.engine.startup.self_check.check_kernels", lambda *args: None)
    options = {
        "quantization": quantization,
        "enforce_eager": eager,
        "max_num_seqs": 19,
        "max_num_batched_tokens": 701,
    }
    engine = start(
        tiny_checkpoint(family, tmp_path), pipelined=True, backend="triton", speculation="ngram", **options
    )
    warm_up_every_size(engine.runner.executor)
    warm = variants.copy()
    variants.clear()
    requests = mixed_requests(30, longest=300, max_tokens=12)
    for wave in requests[:1], requests[1:4], requests[4:]:
        run(engine, [replace(request, prediction=(5, 6, 7, 8) * 3) for request in wave])
    assert len(variants) > 15 and variants - warm == set()


def test_a_wrong_kernel_refuses_to_serve(llama, monkeypatch):
    attention = TritonKernels.attention

    def forgetful(kernels, qkv, layer, *args):
        return attention(kernels, qkv, replace(layer, window=16), *args)

    monkeypatch.setattr(TritonKernels, "attention", forgetful)
    with pytest.raises(
        EngineError, match=r"kernel for causal attention \(4/2 heads of 18.* differs from the reference"
    ):
        start(llama, backend="triton")


def test_a_kernel_that_cannot_run_refuses_to_serve(llama, monkeypatch):
    def fail(*args):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    monkeypatch.setattr(TritonKernels, "linear", fail)
    with pytest.raises(EngineError, match=r"kernel for matmul .* \(Failed to find C compiler\);"):
        start(llama, backend="triton")


def test_a_wrong_tile_refuses_to_serve(tmp_path, monkeypatch):
    """Only a step that gives each expert more than 128 rows reaches the fault."""
    mix = TritonKernels.experts

    def racy(kernels, x, router_logits, experts):
        return mix(kernels, x, router_logits, experts) * (1 + (len(x) * experts.top_k > 128 * experts.count))

    monkeypatch.setattr(TritonKernels, "experts", racy)
    monkeypatch.setattr(self_check, "cases", lambda *args: {})
    monkeypatch.setitem(self_check.TILE_ROWS, "cpu", self_check.TILE_ROWS["cuda"])
    with pytest.raises(EngineError, match=r"kernel for experts \(2 of 5\) differs between its tiles"):
        start(tiny_checkpoint("gpt_oss", tmp_path, num_hidden_layers=1, layer_types=None), backend="triton")


@pytest.mark.parametrize("card", [Gpu(9, 132, 232_448), Gpu(8, 128, 101_376)])
def test_the_start_up_check_launches_every_tile(monkeypatch, card):
    tiles, kernels = set(), TritonKernels(torch.device("meta"), torch.float16)
    kernels.gpu = card

    def note(gpu, kernel, grid, *args, **options):
        if kernel.fn.__name__ == "matmul_kernel":
            tiles.add(repr(binder(kernel)(*args, DEPENDENT=False, **options)[1:]))

    monkeypatch.setattr(Gpu, "launch", note)
    monkeypatch.setattr(self_check, "distance", lambda *results: 0.0)
    monkeypatch.setitem(self_check.TILE_ROWS, "meta", self_check.TILE_ROWS["cuda"])
    linear, stack = (
        self_check.pack_noise(kernels, Linear(2880, 2880, IDENTITY), "int8", count) for count in (1, 32)
    )
    experts = Experts(stack, stack, count=32, top_k=4)
    for loaded in linear, experts:
        self_check.tile_deviation(kernels, loaded)
    tried = tiles.copy()
    for rows in (2**power + more for power in range(14) for more in (0, 1)):
        x = self_check.noise(kernels, rows, 2880)
        kernels.linear(x, linear), kernels.experts(x, x[:, :32].float(), experts)
    assert len(tried) >= 5 and tiles == tried


def test_head_and_sampler_run_from_recordings(llama, monkeypatch):
    engine, requests = start(llama, pipelined=True, backend="reference"), mixed_requests(6, max_tokens=6)
    expected, runner, outside = run(engine, requests), engine.runner, []
    kernels, record = runner.kernels, type(runner.kernels).record

    def note(operation):
        return lambda *args, **options: outside.append(operation) or operation(*args, **options)

    def unnoted(step):
        def replay(*counts):
            before, result = len(outside), record(kernels, step)(*counts)
            del outside[before:]
            return result

        return replay

    monkeypatch.setattr(kernels, "record", unnoted)
    for name in "linear", "sample":
        monkeypatch.setattr(kernels, name, note(getattr(kernels, name)))
    runner.executor.record()
    engine.runner = Runner(runner.executor, runner.ranks)  # only a GPU makes the logits' buffer as it records
    replies = run(engine, requests)
    assert not outside and all(replies[index].tokens == expected[index].tokens for index in expected)
