"""What the loader hands to the engine."""

from collections import Counter

import pytest
import torch

from tailrace.kernels.interface import PAGE_SIZE
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.loader import load_draft, load_model
from tailrace.models.packing import weight_bytes
from tailrace.server.engine.startup.budget import cache_groups
from tests.checkpoints import FAMILIES, WINDOW, tiny_model
from tests.models.harness import load, logprobs


@pytest.mark.parametrize(
    ("family", "needs"),
    [
        ("llama", [("full", None)]),
        ("mistral", [("window", WINDOW)]),
        ("gemma4", [("window", WINDOW), ("full", None)]),
        ("qwen3_5", [("recurrent", None), ("full", None)]),
    ],
)
def test_layers_with_the_same_need_share_a_cache_group(saved, family, needs):
    model = load(saved(family))
    assert [(group.kind, group.window) for group in cache_groups(model)] == needs
    pages = [3, 5][: len(needs)]
    distinct = {id(cache): cache.nbytes for cache in model.new_caches(pages).values()}
    assert sum(distinct.values()) == sum(
        count * group.page_bytes for count, group in zip(pages, cache_groups(model), strict=True)
    )


def test_a_window_that_covers_the_context_is_no_window(saved):
    model = load_model(Checkpoint(saved("gemma2")), load(saved("gemma2")).kernels, PAGE_SIZE)
    assert [group.window for group in cache_groups(model)] == [None]


def test_a_usual_layer_is_seven_operations(saved, monkeypatch):
    model, calls = load(saved("qwen3")), Counter()

    def counted(name, operation):
        def call(*args, **options):
            calls[name] += 1
            return operation(*args, **options)

        return call

    for name in ("add_norm", "linear", "attention", "add", "norm", "gate"):
        monkeypatch.setattr(model.kernels, name, counted(name, getattr(model.kernels, name)))
    logprobs(model)
    assert calls == {"add_norm": 2 * 2 + 1, "linear": 2 * 4 + 1, "attention": 2}


def test_quantization_spares_the_embedding_and_routers_and_keeps_the_head_at_8_bits(edited, unsmoothed):
    folder = edited("qwen3_moe", tie_word_embeddings=True)
    plain, int8, int4 = (load(folder, dummy=True, quantization=kind) for kind in (None, "int8", "int4"))

    def weights(model):
        spec = model.spec
        experts = spec.stack.layers[1].blocks[1].body
        parts = (spec.embedding, experts.router, spec.head, experts.up)
        return [model.parameters.linears[part].bands[0][0][1] for part in parts]

    assert list(map(torch.equal, weights(int4), weights(plain))) == [True, True, False, False]
    assert list(map(torch.equal, weights(int4), weights(int8))) == [True, True, True, False]


def test_the_draft_is_the_int8_model_and_shares_the_rest(saved, unsmoothed):
    checkpoint = Checkpoint(saved("gemma4"))
    model = load_model(checkpoint, load(saved("gemma4")).kernels, 512)
    before = logprobs(model)
    draft = load_draft(checkpoint, model)
    assert torch.equal(logprobs(draft), logprobs(load(saved("gemma4"), quantization="int8")))
    assert torch.equal(logprobs(model), before)
    assert draft.parameters.linears[draft.spec.embedding] is model.parameters.linears[model.spec.embedding]
    assert draft.parameters.mixers is model.parameters.mixers


def test_progress_rises_to_one(saved):
    fractions = []
    load(saved("llama"), progress=fractions.append)
    assert len(fractions) > 2 and fractions == sorted(fractions) and fractions[-1] == 1


@pytest.mark.parametrize("family", ["llama", "llama3", "gpt2", "gpt_oss", "qwen3_5_moe"])
def test_sizes(saved, family):
    checkpoint, model = Checkpoint(saved(family)), tiny_model(family)
    assert checkpoint.parameter_count == model.num_parameters()
    assert weight_bytes(checkpoint.spec, torch.bfloat16) == pytest.approx(
        2 * model.num_parameters(), rel=0.03
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_dummy_weights_need_only_the_config_and_give_sane_logits(edited, family):
    folder = edited(family)
    (folder / "model.safetensors").unlink()
    assert 0.01 < logprobs(load(folder, dummy=True)).std() < 5


def test_dummy_mxfp4(mxfp4):
    assert 0.01 < logprobs(load(mxfp4[0], dummy=True)).std() < 5
