"""The stages of gpu_check.py that compare kernels with the reference and the engine with transformers."""

from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory

import checkpoints
import numpy as np
import torch
from gpu_check import Row
from operands import PACKED_TYPES
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedModel

from tailrace.kernels.interface import IDENTITY, Activation, Attention, Experts, Linear
from tailrace.kernels.triton import TritonKernels
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.loader import load_model
from tailrace.server.engine.core import Engine
from tailrace.server.engine.pooling import PoolingEngine
from tailrace.server.engine.startup import self_check
from tailrace.server.engine.startup.loading import load
from tailrace.server.messages import Delta, EngineConfig, PoolRequest, Request, Sampling

# A family of each group, with the head sizes of its real models.
SMALL = {"hidden_size": 128, "max_position_embeddings": 1024}
MODELS = {
    "qwen3": SMALL | {"head_dim": 128},
    "gemma4": SMALL | {"head_dim": 256, "global_head_dim": 512},
    "gpt_oss": SMALL | {"head_dim": 64},
    "qwen3_5_moe": SMALL | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "opt": SMALL | {"hidden_size": 160, "num_attention_heads": 2},
}
ENCODERS = {
    "mpnet": SMALL,
    "modernbert": SMALL | {"num_attention_heads": 2},
    "flan_t5": {"d_model": 128, "d_kv": 64},
}
REPEATS = 8  # of each kernel on the same input: a race shows as other bits
HEAD_SIZES = (32, 64, 80, 96, 128, 256, 512)


def open_kernels(rehearse: bool) -> TritonKernels:
    """The interpreter has no bfloat16."""
    if rehearse:
        return TritonKernels(torch.device("cpu"), torch.float16)
    return TritonKernels(torch.device("cuda", 0), torch.bfloat16)


def save_model(family: str, folder: str, rehearse: bool) -> PreTrainedModel:
    """Returns transformers' model of what it saved. Only eager attention applies soft caps."""
    config = checkpoints.tiny_config(family, **({} if rehearse else (MODELS | ENCODERS)[family]))
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModel
    kind = AutoModelForCausalLM if family in MODELS else kind
    model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager")
    checkpoints.randomize(model).save_pretrained(folder)
    return model.requires_grad_(False)


def small_config(folder: str, dtype: str, rehearse: bool, eager: bool = False) -> EngineConfig:
    return EngineConfig(
        folder,
        backend="triton",
        dtype=dtype,
        enforce_eager=eager,
        speculation="ngram",
        max_num_seqs=1 if rehearse else 4,
        max_num_batched_tokens=512,
        kv_cache_memory_bytes=2**26,
    )


def repeats_itself(kernels: TritonKernels, case: self_check.Case) -> bool:
    results = []
    for _ in range(REPEATS if kernels.device.type == "cuda" else 2):
        torch.manual_seed(0)
        results.append(case(kernels))
    return all(torch.equal(result, results[0]) for result in results)


def judge(what: str, kernels: TritonKernels, cases: dict[str, self_check.Case]) -> Iterator[Row]:
    error, worst = max((self_check.deviation(kernels, case), name) for name, case in cases.items())
    yield what, f"error {error:.1e} in {worst}", error <= self_check.tolerance(kernels)
    racy = [name for name, case in cases.items() if not repeats_itself(kernels, case)]
    yield f"{what}, repeated", f"other bits in {', '.join(racy)}" if racy else "the same bits", not racy


def model_kernels(family: str, rehearse: bool) -> Iterator[Row]:
    kernels = open_kernels(rehearse)
    with TemporaryDirectory() as folder:
        save_model(family, folder, rehearse)
        cases = self_check.cases(load_model(Checkpoint(folder), kernels, 512), None)
    yield from judge(f"{len(cases)} shapes in {kernels.dtype}", kernels, cases)


def attention_kernels(rehearse: bool) -> Iterator[Row]:
    kernels, context = open_kernels(rehearse), 12 if rehearse else 1500
    cases = {}
    for size in HEAD_SIZES[:1] if rehearse else HEAD_SIZES:
        layer = Attention(8, 2, size, size**-0.5, soft_cap=20.0 if size == 256 else None)
        first_page = 2**31 // kernels.new_cache(layer, 1).numel() + 1
        cases[f"heads of {size}"] = partial(self_check.try_mixer, layer, context, first_page=first_page)
    yield from judge(f"{kernels.dtype}, page offsets past 2^31", kernels, cases)


def packed_kernels(kinds: list[str], rehearse: bool) -> Iterator[Row]:
    """Each height of tile, and the tallest for experts too."""
    kernels, (inputs, outputs) = open_kernels(rehearse), (256, 8) if rehearse else (4096, 256)
    up = Linear(inputs, outputs, Activation("silu", gated=True))
    for kind in kinds[:1] if rehearse else kinds:
        storage, counts = PACKED_TYPES.get(kind, kind), (3,) if rehearse else self_check.TILE_ROWS["cuda"]
        cases = {f"{rows} rows": partial(self_check.try_linear, up, storage, rows) for rows in counts}
        if kind in ("int8", "MXFP4"):
            experts = Experts(up, Linear(outputs, outputs, IDENTITY), count=4, top_k=2)
            cases["experts"] = partial(self_check.try_experts, experts, storage, 2 * counts[-1])
        yield from judge(kind, kernels, cases)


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


def against_transformers(family: str, precisions: tuple[str, ...], rehearse: bool) -> Iterator[Row]:
    """Float32 runs with and without graphs. In 16 bits, transformers' own error is the measure."""
    narrow = "float16" if rehearse else "bfloat16"
    settings = {"32 bits": [("float32", True), ("float32", False)], "16 bits": [(narrow, False)]}
    with TemporaryDirectory() as folder:
        exact = save_model(family, folder, rehearse)
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, narrow), **plain)
        for dtype, eager in (setting for precision in precisions for setting in settings[precision]):
            ours, theirs = [], []
            for tokens, logprobs in engine_logprobs(small_config(folder, dtype, rehearse, eager), rehearse):
                chosen = range(len(tokens) - len(logprobs) - 1, len(tokens) - 1), tokens[-len(logprobs) :]
                expected = checkpoints.model_logprobs(exact, tokens)[chosen]
                ours.append(torch.tensor(logprobs) - expected)
                theirs.append(checkpoints.model_logprobs(rounded, tokens)[chosen] - expected)
            what = f"{dtype}, {'no graphs' if eager else 'graphs'}"
            if dtype == "float32":
                yield within(what, "logprobs", torch.cat(ours))
            else:
                error, peer = (float(torch.cat(errors).abs().mean()) for errors in (ours, theirs))
                yield what, f"mean error {error:.1e}; transformers' own is {peer:.1e}", error <= 3 * peer


def within(what: str, values: str, errors: torch.Tensor) -> Row:
    error = float(errors.abs().max())
    return what, f"{values} within {error:.1e}", error <= 1e-3


def pool(engine: PoolingEngine, texts: list[torch.Tensor]) -> torch.Tensor:
    engine.add(PoolRequest(0, torch.cat(texts).int().numpy(), np.array([*map(len, texts)], np.int32)))
    while not (pooled := engine.step().pooled):
        pass
    return torch.from_numpy(pooled[0].vectors)


def encoder_against_transformers(family: str, rehearse: bool) -> Iterator[Row]:
    torch.manual_seed(0)
    lengths = (9,) if rehearse else (300, 1, 35, 8)
    texts = [torch.randint(3, checkpoints.VOCAB_SIZE, (length,)) for length in lengths]
    with TemporaryDirectory() as folder:
        exact = save_model(family, folder, rehearse)
        loaded = load(small_config(folder, "float32", rehearse))
    if not exact.config.is_encoder_decoder:
        expected = torch.cat([exact(text[None])[0].mean(1) for text in texts])
        yield within(
            "float32, graphs", "vectors", pool(PoolingEngine(loaded, pipelined=True), texts) - expected
        )
        return
    engine, errors = Engine(loaded, pipelined=True), []
    start, count = engine.ready.decoder_prompt, 2 if rehearse else 40
    requests = [
        Request(index, start, count, Sampling(seed=index), logprobs=0, encoder_prompt=tuple(text.tolist()))
        for index, text in enumerate(texts)
    ]
    for text, deltas in zip(texts, generate(engine, requests).values(), strict=True):
        reply = [token for delta in deltas for token in delta.tokens]
        logits = exact(text[None], decoder_input_ids=torch.tensor([[*start, *reply[:-1]]])).logits[0, -count:]
        ours = torch.tensor([entry.chosen for delta in deltas for entry in delta.logprobs])
        errors.append(ours - logits.log_softmax(1)[range(count), reply])
    yield within("float32, graphs", "logprobs", torch.cat(errors))


DENSE, *OTHERS = MODELS
KINDS = ["int8", "int4", *PACKED_TYPES]
FIRST_STAGES = {f"engine, {DENSE}": partial(against_transformers, DENSE, ("16 bits",))}
STAGES = {
    **{
        f"engine, {family}": partial(against_transformers, family, ("16 bits", "32 bits"))
        for family in OTHERS
    },
    f"engine, {DENSE} in float32": partial(against_transformers, DENSE, ("32 bits",)),
    "kernels, attention": attention_kernels,
    **{f"kernels, packed {part + 1}": partial(packed_kernels, KINDS[part::3]) for part in range(3)},
    **{f"engine, {family}": partial(encoder_against_transformers, family) for family in ENCODERS},
    **{f"kernels, {family}": partial(model_kernels, family) for family in MODELS | ENCODERS},
}
