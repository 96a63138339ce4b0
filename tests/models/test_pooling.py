"""Embedders and classifiers give what sentence-transformers and transformers give, whatever the batch."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

from tailrace.models.checkpoint import Checkpoint
from tailrace.models.hub import download
from tailrace.server.bench.prose import prose
from tailrace.server.engine.pooling import PoolingEngine
from tailrace.server.engine.startup.loading import load
from tailrace.server.messages import EngineConfig, EngineError, PoolRequest
from tests.checkpoints import ENCODERS, ROPE_THRESHOLD, randomize, tiny_config
from tests.models.harness import TOKENS, edit_config, editing_weights, refused

# Past a page, a window and the longest distance that has a bucket of its own.
TEXTS = [TOKENS * 2, TOKENS[3:4], TOKENS[::-1][:ROPE_THRESHOLD], TOKENS[5:12]]
DECODERS = ["qwen3", "gemma3", "phi3"]
BIDIRECTIONAL = {"use_bidirectional_attention": True}


def start(folder, pipelined=None, **options):
    return PoolingEngine(load(EngineConfig(str(folder), **{"backend": "cpu"} | options)), pipelined)


def request(id, texts, types=None, **fields):
    def flat(lists):
        return np.concatenate(lists).astype(np.int32)

    return PoolRequest(
        id, flat(texts), np.array(list(map(len, texts)), np.int32), types and flat(types), **fields
    )


def finish(engine):
    vectors = {}
    while engine.busy:
        vectors |= {pooled.id: pooled.vectors for pooled in engine.step().pooled}
    return vectors


def pool(engine, texts, types=None, **fields):
    engine.add(request(0, texts, types, **fields))
    return finish(engine)[0]


def save(auto_class, family, folder, **overrides):
    model = randomize(auto_class.from_config(tiny_config(family, **overrides), attn_implementation="eager"))
    model.save_pretrained(folder)
    return model.requires_grad_(False)


def save_modules(folder, *modules):
    """As sentence-transformers saves them, after a transformer."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, module in enumerate(modules, 1):
        kind = type(module)
        entries.append({"path": f"{index}_{kind.__name__}", "type": f"{kind.__module__}.{kind.__name__}"})
        (folder / entries[-1]["path"]).mkdir()
        module.save(str(folder / entries[-1]["path"]))
    (folder / "modules.json").write_text(json.dumps(entries))


@torch.no_grad()
def embed(model, modules, tokens, **features):
    ids = torch.tensor([tokens])
    features |= {"token_embeddings": model(ids)[0], "attention_mask": torch.ones_like(ids)}
    for module in modules:
        features = module(features)
    return features["sentence_embedding"][0].numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [*((family, {}) for family in [*ENCODERS, *DECODERS, "t5"]), ("gemma3", BIDIRECTIONAL)],
)
def test_embedders(tmp_path, backend, family, overrides):
    auto_class = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
    model = save(auto_class, family, tmp_path, **overrides)
    mode = "lasttoken" if family in DECODERS and not overrides else "mean"
    modules = [Pooling(model.config.hidden_size, mode)]
    if family in DECODERS:  # an encoder takes the mean without being told
        save_modules(tmp_path, *modules)
    engine = start(tmp_path, backend=backend, max_num_batched_tokens=64)
    assert (engine.ready.task, engine.ready.normalized) == ("embed", False)
    assert_close(pool(engine, TEXTS), [embed(model, modules, text) for text in TEXTS])


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [*((family, {}) for family in [*ENCODERS, "qwen3"]), ("modernbert", {"classifier_pooling": "mean"})],
)
def test_classifiers(tmp_path, backend, family, overrides):
    model = save(transformers.AutoModelForSequenceClassification, family, tmp_path, num_labels=3, **overrides)
    texts = TEXTS[1:]
    types = [[int(index > len(text) // 2) for index in range(len(text))] for text in texts]
    engine = start(tmp_path, backend=backend)
    assert (engine.ready.task, engine.ready.output_size) == ("classify", 3)

    def logits(text, types):
        pair = (
            {"token_type_ids": torch.tensor([types])} if family == "bert" else {}
        )  # the others have no pairs
        return model(torch.tensor([text]), **pair).logits[0]

    assert_close(pool(engine, texts, types), list(map(logits, texts, types)))


@pytest.mark.parametrize(
    ("modes", "include_prompt"), [(Pooling.POOLING_MODES, True), (("max", "mean"), False), ("cls", True)]
)
def test_pooling_modes_dense_layers_and_prompts(tmp_path, modes, include_prompt):
    model, pooling = save(transformers.AutoModel, "bert", tmp_path), Pooling(72, modes, include_prompt)
    torch.manual_seed(0)
    first = Dense(pooling.get_embedding_dimension(), 50)
    modules = [pooling, first, Dense(50, 20, bias=False, activation_function=None), Normalize()]
    save_modules(tmp_path, *modules)
    engine, texts = start(tmp_path), [TEXTS[0], TEXTS[3]]
    assert (engine.ready.output_size, engine.ready.normalized) == (20, True)
    expected = [embed(model, modules, text, prompt_length=3) for text in texts]
    assert_close(pool(engine, texts, prompt_length=3), expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {}),
        ("bert", {"quantization": "int8"}),
        ("mpnet", {"dtype": "bfloat16", "pipelined": True}),
        ("modernbert", {"enforce_eager": True}),
        ("qwen3", {}),  # whose long texts are cut into chunks
    ],
)
def test_a_vector_has_the_same_bits_in_any_batch(tmp_path, family, options):
    save(transformers.AutoModel, family, tmp_path)
    save_modules(tmp_path, Pooling(72, "lasttoken" if family in DECODERS else "mean"))
    engine, rng = (
        start(tmp_path, max_num_batched_tokens=100, max_num_seqs=7, **options),
        np.random.default_rng(0),
    )
    texts = [rng.integers(3, 200, rng.choice([1, 5, 20, 33, 150])) for _ in range(60)]
    for id in range(6):
        engine.add(request(id, texts[10 * id : 10 * id + 10], tenant=id % 2))
    engine.step()
    engine.abort([0, 5, 99])
    together = finish(engine)
    assert sorted(together) == [1, 2, 3, 4] and engine.step().stats.waiting == 0
    for id, vectors in together.items():
        alone = [pool(engine, [text])[0] for text in texts[10 * id : 10 * id + 10]]
        assert np.array_equal(vectors, alone)


def test_the_length_is_the_one_that_the_model_was_made_for(tmp_path):
    save(transformers.AutoModel, "roberta", tmp_path)
    assert start(tmp_path).ready.max_model_len == 510
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 1e30}')
    assert start(tmp_path).ready.max_model_len == 510
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 128}')
    assert start(tmp_path).ready.max_model_len == 128
    assert start(tmp_path, max_model_len=300).ready.max_model_len == 300
    with pytest.raises(EngineError, match="the model has 510 positions"):
        start(tmp_path, max_model_len=511)


@pytest.mark.parametrize("family", ENCODERS)
def test_a_masked_language_model_embeds(tmp_path, family):
    model = save(transformers.AutoModelForMaskedLM, family, tmp_path)
    if family == "bert":
        with editing_weights(tmp_path) as tensors:
            for name in [name for name in tensors if "LayerNorm" in name]:
                tensors[name.replace("weight", "gamma").replace("bias", "beta")] = tensors.pop(name)
    assert_close(pool(start(tmp_path), TEXTS[3:]), [embed(model.base_model, [Pooling(72)], TEXTS[3])])


def test_what_cannot_be_served_is_refused(tmp_path, edited):
    save(transformers.AutoModelForTokenClassification, "bert", tmp_path)
    with refused("The head of BertForTokenClassification is not supported"):
        Checkpoint(tmp_path)
    edit_config(tmp_path, architectures=["BertModel"])
    (tmp_path / "modules.json").write_text('[{"path": "1_Splade", "type": "models.SpladePooling"}]')
    with refused("module SpladePooling is not supported"):
        Checkpoint(tmp_path)
    save_modules(folder := edited("qwen3_5"), Pooling(72))
    with refused("recurrent layers or shared keys cannot embed"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_real_embedders(name):
    folder = download(name)
    oracle, texts = (
        SentenceTransformer(str(folder), device="cpu"),
        ["query: Who keeps the mill?", prose(100), prose(1500)],
    )
    engine, tokens = start(folder), oracle.tokenizer(texts, truncation=True).input_ids
    assert engine.ready.max_model_len == oracle.max_seq_length
    expected = oracle.encode(texts)
    assert_close(pool(engine, tokens), expected)
    if "MiniLM" in name:
        assert (pool(start(folder, quantization="int8"), tokens) * expected).sum(1).min() >= 0.999
