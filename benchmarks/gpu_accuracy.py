"""The stages of gpu_check.py that compare kernels with the reference and the engine with transformers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import checkpoints
import torch
from gpu_check import Row
from transformers import AutoModelForCausalLM

from tailrace.kernels.interface import Activation, Attention, Linear
from tailrace.kernels.triton import TritonKernels
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.loader import load_model
from tailrace.server.engine.core import Engine
from tailrace.server.engine.startup import self_check
from tailrace.server.engine.startup.loading import load
from tailrace.server.messages import Delta, EngineConfig, Request, Sampling

# A family of each group, with the head sizes of its real models.
SMALL = {"hidden_size": 128, "max_position_embeddings": 1024}
MODELS = {
    "qwen3": SMALL | {"head_dim": 128},
    "gemma4": SMALL | {"head_dim": 256, "global_head_dim": 512},
    "gpt_oss": SMALL | {"head_dim": 64},
    "qwen3_5_moe": SMALL | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "opt": SMALL | {"hidden_size": 160, "num_attention_heads": 2},
}
HEAD_SIZES = (32, 64, 80, 96, 128, 256, 512)


def open_kernels(rehearse: bool) -> TritonKernels:
    """The interpreter has no bfloat16."""
    if rehearse:
        return TritonKernels(torch.device("cpu"), torch.float16)
    return TritonKernels(torch.device("cuda", 0), torch.bfloat16)


def save_model(family: str, folder: str, rehearse: bool) -> Path:
    return checkpoints.tiny_checkpoint(family, folder, **({} if rehearse else MODELS[family]))


def judge(what: str, kernels: TritonKernels, trials: dict[str, self_check.Trial]) -> Row:
    error, worst = max((self_check.deviation(kernels, trial), name) for name, trial in trials.items())
    return what, f"error {error:.1e} in {worst}", error <= self_check.tolerance(kernels)


def model_kernels(family: str, rehearse: bool) -> Iterator[Row]:
    kernels = open_kernels(rehearse)
    with TemporaryDirectory() as folder:
        model = load_model(Checkpoint(save_model(family, folder, rehearse)), kernels, 512)
    trials = self_check.trials(model, None, self_check.CONTEXT[kernels.device.type])
    yield judge(f"{len(trials)} shapes in {kernels.dtype}", kernels, trials)
    if experts := next(iter(model.parameters.experts.values()), None):
        storages = ["mxfp4"] if family == "gpt_oss" else ["int8", "int4"]
        rows = 9 if rehearse else 600
        trials = {storage: partial(self_check.try_experts, experts, storage, rows) for storage in storages}
        yield judge("packed experts", kernels, trials)


def attention_kernels(rehearse: bool) -> Iterator[Row]:
    kernels, context = open_kernels(rehearse), 12 if rehearse else 1500
    trials = {}
    for size in HEAD_SIZES[:1] if rehearse else HEAD_SIZES:
        layer = Attention(8, 2, size, size**-0.5, soft_cap=20.0 if size == 256 else None)
        first_page = 2**31 // kernels.new_cache(layer, 1).numel() + 1
        trials[f"heads of {size}"] = partial(self_check.try_mixer, layer, context, first_page=first_page)
    yield judge(f"{kernels.dtype}, page offsets past 2^31", kernels, trials)


def quantized_kernels(rehearse: bool) -> Iterator[Row]:
    kernels, size = open_kernels(rehearse), 96 if rehearse else 4096
    like = Linear(size, size // 4, Activation("silu", gated=True))
    for storage in "int8", "int4", "mxfp4":
        trials = {f"{rows} rows": partial(self_check.try_linear, like, storage, rows) for rows in (40, 300)}
        yield judge(storage, kernels, trials)


def generate(engine: Engine, requests: list[Request]) -> dict[int, list[Delta]]:
    deltas: dict[int, list[Delta]] = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.busy:
        for delta in engine.step().deltas:
            deltas[delta.id].append(delta)
    return deltas


def engine_logprobs(config: EngineConfig, rehearse: bool) -> Iterator[tuple[list[int], list[float]]]:
    """Each request's tokens, and its last logprobs. Long prompts share a prefix and take two steps."""
    generator = torch.Generator().manual_seed(0)
    text = torch.randint(3, checkpoints.VOCAB_SIZE, (700,), generator=generator).tolist()
    prompts = [text[:16]] if rehearse else [text[:650], text[:600] + text[:40], text[5:40], text[-1:]]
    requests = [
        Request(
            index,
            tuple(prompt),
            2 if rehearse else 40,
            Sampling(top_k=40, seed=index),
            logprobs=0,
            score_prompt=index == 0,
        )
        for index, prompt in enumerate(prompts)
    ]
    for index, deltas in generate(Engine(load(config), pipelined=True), requests).items():
        reply = [token for delta in deltas for token in delta.tokens]
        scores = [entry.chosen for delta in deltas for entry in delta.prompt_logprobs + delta.logprobs]
        yield prompts[index] + reply, scores


def against_transformers(family: str, rehearse: bool) -> Iterator[Row]:
    narrow = "float16" if rehearse else "bfloat16"
    with TemporaryDirectory() as folder:
        save_model(family, folder, rehearse)
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        load = partial(AutoModelForCausalLM.from_pretrained, folder, **plain)
        exact, rounded = load(dtype=torch.float32), load(dtype=getattr(torch, narrow))
        base = EngineConfig(
            folder,
            backend="triton",
            max_num_seqs=1 if rehearse else 4,
            max_num_batched_tokens=512,
            kv_cache_memory_bytes=2**26,
        )
        for dtype, eager in ("float32", True), ("float32", False), (narrow, False):
            ours, theirs = [], []
            for tokens, logprobs in engine_logprobs(
                replace(base, dtype=dtype, enforce_eager=eager), rehearse
            ):
                chosen = range(len(tokens) - len(logprobs) - 1, len(tokens) - 1), tokens[-len(logprobs) :]
                expected = checkpoints.model_logprobs(exact, tokens)[chosen]
                ours.append(torch.tensor(logprobs) - expected)
                theirs.append(checkpoints.model_logprobs(rounded, tokens)[chosen] - expected)
            what = f"{dtype}, {'no graphs' if eager else 'graphs'}"
            if dtype == "float32":
                error = float(torch.cat(ours).abs().max())
                yield what, f"logprobs within {error:.1e}", error <= 1e-3
            else:
                error, peer = (float(torch.cat(errors).abs().mean()) for errors in (ours, theirs))
                yield what, f"mean error {error:.1e}; transformers' own is {peer:.1e}", error <= 3 * peer


STAGES = {
    **{f"engine, {family}": partial(against_transformers, family) for family in MODELS},
    "kernels, attention": attention_kernels,
    "kernels, quantized": quantized_kernels,
    **{f"kernels, {family}": partial(model_kernels, family) for family in MODELS},
}
