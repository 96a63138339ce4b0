"""Adapters give peft's log-probabilities, whatever shares their batch. Those that cannot are refused."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSeq2SeqLM

from tailrace.models.checkpoint import Checkpoint
from tailrace.models.lora import read_adapters
from tailrace.server.engine.processes.handle import EngineHandle
from tailrace.server.messages import EngineConfig, Request, Sampling
from tests.adapters import KINDS, make_adapter
from tests.checkpoints import model_logprobs, randomize, reference_model, tiny_config, tiny_model
from tests.engine.driver import Replies, mixed_requests, run, run_alone, start
from tests.engine.test_speculation import always_drafting
from tests.models import test_encoder_decoders as seq2seq
from tests.models.harness import TOKENS, refused
from tests.models.llama_cpp import convert

ATTENTION = {"target_modules": ["q_proj", "v_proj", "o_proj"]}


def adapted(base, folder, kinds=KINDS):
    """The base and each adapter as peft runs them, and the adapters as the engine takes them."""
    models = [make_adapter(base, folder / name, seed, **kinds[name]) for seed, name in enumerate(kinds)]
    return [base, *models], tuple((name, str(folder / name)) for name in kinds)


@pytest.fixture(scope="module")
def llama(saved, tmp_path_factory):
    folder = saved("llama3")
    return folder, *adapted(reference_model(str(folder)), tmp_path_factory.mktemp("adapters"))


def scoring(count, prompt=TOKENS[:37]):
    return [
        Request(index, tuple(prompt), 3, Sampling(seed=index), logprobs=0, score_prompt=True, adapter=index)
        for index in range(count)
    ]


def assert_matches(models, replies, prompt=TOKENS[:37], tolerance=1e-4):
    for index, model in enumerate(models):
        reply = replies[index]
        tokens = [*prompt, *reply.tokens]
        expected = model_logprobs(model, tokens[:-1])[range(len(tokens) - 1), tokens[1:]]
        ours = torch.tensor([scores.chosen for scores in reply.prompt_logprobs + reply.logprobs])
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)
        assert index == 0 or reply.prompt_logprobs != replies[0].prompt_logprobs


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_adapters_and_the_base_in_one_batch(llama, backend):
    folder, models, adapters = llama
    engine = start(folder, backend=backend, adapters=adapters, kv_cache_memory_bytes=1 << 22)
    assert_matches(models, run(engine, scoring(len(models))))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", KINDS["patterned"]),  # transposed, and fused
        ("gpt_neox", KINDS["everywhere"]),  # fused head by head, beside the feed-forward
        ("phi3", KINDS["everywhere"]),  # a fused gate
        ("opt_post_norm", KINDS["everywhere"]),
        ("olmo2", KINDS["everywhere"]),
        ("gemma4", KINDS["everywhere"]),
        ("qwen3_5", KINDS["everywhere"]),
        ("gpt_oss", ATTENTION),
        ("qwen3_5_moe", {"target_modules": r".*(shared_expert\.\w+_proj|in_proj_\w+)"}),
    ],
)
def test_families(saved, tmp_path, family, config):
    models, adapters = adapted(reference_model(str(saved(family))), tmp_path, {"one": config})
    assert_matches(models, run(start(saved(family), adapters=adapters), scoring(2)))


@pytest.mark.parametrize("family", ["flan_t5", "bart"])
def test_encoder_decoders(tmp_path, family):
    base = randomize(AutoModelForSeq2SeqLM.from_config(tiny_config(family)))
    base.save_pretrained(tmp_path / "base")
    models, adapters = adapted(base, tmp_path, {"one": KINDS["everywhere"]})
    engine = start(tmp_path / "base", adapters=adapters)
    sent = seq2seq.requests(engine.ready.decoder_prompt, [TOKENS, TOKENS], 4)
    sent = [replace(request, adapter=request.id) for request in sent]
    replies = run(engine, sent)
    for model, request in zip(models, sent, strict=True):
        seq2seq.assert_matches(model.requires_grad_(False), [request], replies)


def test_a_gguf_base_whose_rows_are_permuted(llama, tmp_path):
    folder, models, adapters = llama
    file = convert(shutil.copytree(folder, tmp_path / "model"))
    assert_matches(models, run(start(file, adapters=adapters), scoring(len(models))))


def test_a_quantized_base(llama):
    folder, models, adapters = llama
    replies = run(start(folder, adapters=adapters, quantization="int8"), scoring(len(models)))
    assert_matches(models, replies, tolerance=0.15)
    with pytest.raises(AssertionError):
        assert_matches([models[0]] * len(models), replies, tolerance=0.15)


def test_tensor_parallelism(llama):
    folder, models, adapters = llama
    sizes = {"max_num_batched_tokens": 256, "kv_cache_memory_bytes": 1 << 22}
    engine = EngineHandle(EngineConfig(str(folder), tensor_parallel_size=2, adapters=adapters, **sizes))
    try:
        engine.wait_ready()
        engine.send(scoring(len(models)))
        replies = Replies()
        while not all(replies[index].finish for index in range(len(models))):
            replies.take(engine.receive())
    finally:
        engine.close()
    assert_matches(models, replies)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_bits_alone_and_mixed(llama, dtype):
    folder, _, adapters = llama
    sent = [replace(request, adapter=request.id % 3) for request in mixed_requests(12, max_tokens=20)]
    expected = {}
    for index in range(3):  # each on a server that has no other adapter
        engine = start(folder, dtype=dtype, adapters=adapters[:index][-1:], enable_prefix_caching=False)
        expected |= run_alone(engine, [replace(one, adapter=min(index, 1)) for one in sent[index::3]])
    assert run(start(folder, dtype=dtype, adapters=adapters), sent) == expected
    assert run(start(folder, dtype=dtype, adapters=adapters, pipelined=True, pages=20), sent) == expected
    drafting = always_drafting(folder, "model", dtype=dtype, adapters=adapters)
    replies = run(drafting, sent)
    assert replies == expected and replies.stats.accepted


def test_cached_pages_never_cross_adapters(llama):
    folder, _, adapters = llama
    engine = start(folder, adapters=adapters)
    sent = [Request(index, tuple(TOKENS), 1, adapter=index % 4) for index in range(8)]
    assert [reply.cached_tokens for reply in run_alone(engine, sent).values()] == [0] * 4 + [64] * 4


def read(folder, model):
    return read_adapters([("mine", str(folder))], Checkpoint(model))[0]


def test_the_digest_follows_what_an_adapter_does(llama, tmp_path):
    model, _, [(_, original), *_] = llama
    copy = shutil.copytree(original, tmp_path / "copy")
    torch.save(load_file(copy / "adapter_model.safetensors"), copy / "adapter_model.bin")
    (copy / "adapter_model.safetensors").unlink()
    assert read(copy, model).digest() == read(original, model).digest()
    edit(copy, lora_alpha=33)
    assert read(copy, model).digest() != read(original, model).digest()


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("base", "config", "cause"),
    [
        ({"hidden_size": 64}, {}, "another model: its layers.0.self_attn.q_proj has the shape [96, 64], not"),
        ({"num_hidden_layers": 3}, {}, "another model: this one has no layers.2."),
        ({"num_hidden_layers": 1}, {}, "another model: it has nothing for layers.1."),
        ({}, {"use_dora": True}, "sets use_dora"),
        ({}, {"init_lora_weights": "pissa"}, "was initialized with pissa"),
        ({}, {"bias": "all"}, "bias, but only low-rank updates"),
        ({}, {"modules_to_save": ["norm"]}, "norm.weight, but only low-rank updates"),
        ({}, {"target_modules": ["embed_tokens"]}, "lora_embedding_A, but only"),
        ({}, {"target_modules": ["lm_head"]}, "changes lm_head"),
    ],
)
def test_what_peft_made_and_we_cannot_serve(saved, tmp_path, base, config, cause):
    make_adapter(tiny_model("llama3", **base), tmp_path, **config)
    with refused(cause):
        read(tmp_path, saved("llama3"))


def test_routed_experts_are_refused(saved, tmp_path):
    name = "base_model.model.model.layers.0.block_sparse_moe.experts.0.w1"
    factors = {f"{name}.lora_A.weight": torch.ones(8, 72), f"{name}.lora_B.weight": torch.ones(88, 8)}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    with refused("routed experts cannot be adapted"):
        read(tmp_path, saved("mixtral"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit(folder, peft_type="IA3"), "is of the type IA3"),
        (lambda folder: edit(folder, r=8), "its config gives the rank 8"),
        (lambda folder: edit(folder, lora_alpha=None), "invalid rank or alpha"),
        (lambda folder: edit(folder, rank_pattern={"(": 1}), "invalid rank or alpha"),
        (lambda folder: edit(folder, lora_alpha=float("nan")), "not finite"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "Cannot read"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model.safetensors"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("version"), "truncated or damaged"),
    ],
)
def test_damaged_files(llama, tmp_path, damage, cause):
    model, _, [(_, original), *_] = llama
    damage(copy := shutil.copytree(original, tmp_path / "copy"))
    with refused(cause):
        read(copy, model)
