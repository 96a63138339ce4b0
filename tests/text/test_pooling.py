"""Real tokenizers, against what transformers and sentence-transformers make of the same texts."""

import json
import random
from functools import cache

import numpy as np
import pytest

from tailrace.models.hub import download
from tailrace.server.messages import Ready
from tailrace.server.text import limits
from tailrace.server.text.pooling import Pooler
from tailrace.server.text.request import RequestError
from tailrace.server.text.tokenizer import Tokenizer

BERT = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = [BERT, "sentence-transformers/all-mpnet-base-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
LIMIT = 24
WORDS = [
    "The",
    "mill's",
    "wheel",
    "Ünïcödé",
    "水車",
    "😀",
    "[SEP]",
    "</s>",
    "\n",
    " ",
    "antidisestablishment",
]


@cache
def tokenizer_of(model):
    folder = download(model, weights=False)
    return Tokenizer(folder, folder)


def pooler(folder, model=BERT, output_size=2, **files):
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    tokenizer = tokenizer_of(model)
    ready = Ready(LIMIT, tokenizer.size, 16, 0, "none", task="embed", output_size=output_size)
    return Pooler(tokenizer, folder, ready)


def rows(request, values):
    return [row.tolist() for row in np.split(values, request.lengths.cumsum()[:-1])]


def random_texts(count):
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=chance.randint(1, 14))) + "." for _ in range(count)]


def expected(model, *texts, length):
    tokenizer = tokenizer_of(model)
    try:
        return tokenizer.pretrained(*texts, truncation="longest_first", max_length=length)
    finally:
        tokenizer.backend.no_truncation()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("length", [11, 12, 10**6])
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(tmp_path, model, length):
    ours, texts = pooler(tmp_path, model), random_texts(150)
    request = ours.texts(texts, "", length, 0)
    assert rows(request, request.tokens) == expected(model, texts, length=min(length, LIMIT))["input_ids"]
    for query in texts[:8]:
        request = ours.pairs(query, texts, length, None, 0)
        theirs = expected(model, [query] * len(texts), texts, length=min(length, LIMIT))
        assert rows(request, request.tokens) == theirs["input_ids"]
        types = None if request.token_types is None else rows(request, request.token_types)
        assert types == theirs.get("token_type_ids")


def test_a_long_text_is_refused_with_both_counts_or_cut_without_being_read(tmp_path):
    ours = pooler(tmp_path)
    assert ours.texts(["a " * 22], "", None, 0).lengths == [LIMIT]
    with pytest.raises(RequestError, match=r"input\.70: .* 24 tokens.* has 25\."):
        ours.texts(["a"] * 70 + ["a " * 23], "", None, 0)
    with pytest.raises(RequestError, match=r"documents\.0: .* has 25\."):
        ours.pairs("a " * 11, ["b " * 11], None, None, 0)
    with pytest.raises(RequestError, match=r"input\.1: .* has more than"):
        ours.texts(["a", "a " * 4_000_000], "", None, 0)
    assert ours.texts(["a " * 4_000_000], "", LIMIT, 0).lengths == [LIMIT]
    with pytest.raises(RequestError, match=f"at most {limits.SEQUENCES} texts"):
        ours.texts([""] * 10**6, "", None, 0)


def test_prompts_and_case_follow_the_checkpoints_files(tmp_path):
    prompts = {"query": "Query: ", "passage": "A passage: ", "sts": "S: "}
    ours = pooler(
        tmp_path,
        MODELS[2],
        config_sentence_transformers={"prompts": prompts, "default_prompt_name": "sts"},
        sentence_bert_config={"do_lower_case": True},
    )
    assert ours.prompt() == ours.prompt(input_type="clustering") == "S: "
    assert ours.prompt("query") == ours.prompt(input_type="search_query") == "Query: "
    assert ours.prompt(input_type="document") == "A passage: "
    with pytest.raises(RequestError, match="query, passage, sts"):
        ours.prompt("other")
    request, tokenizer = ours.texts(["Mill"], "Query: ", None, 0), tokenizer_of(MODELS[2])
    assert tokenizer.decode(request.tokens.tolist()) == "query: mill"
    assert request.prompt_length == len(tokenizer.encode("query: "))
    assert pooler(tmp_path).texts(["mill"], "query: ", None, 0).prompt_length == len(["[CLS]", "query", ":"])


@pytest.mark.parametrize(
    ("config", "probabilities"),
    [
        ({}, [0.25, 0.75]),
        ({"problem_type": "multi_label_classification"}, [0.5, 0.75]),
        ({"problem_type": "regression"}, [0, np.log(3)]),
    ],
)
def test_probabilities_follow_the_kind_of_problem(tmp_path, config, probabilities):
    logits = np.log([[1, 3]], dtype=np.float32)
    assert pooler(tmp_path, config=config).probabilities(logits)[0] == pytest.approx(probabilities)


def test_relevance_is_a_sigmoid_unless_the_checkpoint_names_another_function(tmp_path):
    logits = np.array([-200, 0, 200], np.float32)
    assert pooler(tmp_path, output_size=1).relevance(logits) == pytest.approx([0, 0.5, 1])
    config = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
    assert pooler(tmp_path, output_size=1, config=config).relevance(logits).tolist() == [-200, 0, 200]
