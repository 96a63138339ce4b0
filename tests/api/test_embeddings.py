"""Real embedders, rerankers and classifiers through the server and `LLM`, against sentence-transformers."""

import sys
from pathlib import Path

import httpx
import numpy as np
import ollama
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from tailrace import LLM
from tailrace.server.api.routes import ROUTES
from tailrace.server.text import limits
from tests.api.scripted import BODIES, HELLO
from tests.clients.isolation import run_isolated
from tests.servers import running_server

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KEY = "secret"
QUERY = "What turns the wheel of a mill?"
TEXTS = [
    "Flour is sold by the kilo in Århus.",
    "The river drives the mill's wheel, and leaves by the tailrace.",
    "",
    "A windmill has sails.",
    "The miller slept. " * 200,
]
ANY_ROUTE = {"input": "a", "query": "a", "documents": ["a"], "prompt": "a", "messages": HELLO}


def served(model):
    with (
        running_server(model, env={"TAILRACE_API_KEY": KEY}) as server,
        httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {KEY}"}, timeout=60) as client,
    ):
        yield client
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def embedder():
    yield from served(EMBEDDER)


@pytest.fixture(scope="module")
def reranker():
    yield from served(RERANKER)


def embed(client, texts, **fields):
    reply = client.post("/v1/embeddings", json={"input": texts, **fields}).raise_for_status().json()
    assert [entry["index"] for entry in reply["data"]] == list(range(len(reply["data"])))
    return np.array([entry["embedding"] for entry in reply["data"]], np.float32)


def test_embeddings_are_those_of_sentence_transformers_in_every_form(embedder):
    reference = SentenceTransformer(EMBEDDER, device="cpu")
    vectors = embed(embedder, TEXTS, truncate=True)
    assert vectors == pytest.approx(reference.encode(TEXTS), abs=1e-4)
    short = reference.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    assert embed(embedder, TEXTS, truncate_prompt_tokens=-1, dimensions=64) == pytest.approx(short, abs=1e-4)

    ids = reference.tokenizer(TEXTS[:2])["input_ids"]
    assert np.array_equal(embed(embedder, ids), vectors[:2])
    assert np.array_equal(embed(embedder, ids[1]), vectors[1:2])
    assert np.array_equal(embed(embedder, TEXTS[1]), vectors[1:2])
    with openai.OpenAI(base_url=f"{embedder.base_url}/v1", api_key=KEY) as client:  # which asks for base64
        reply = client.embeddings.create(model=EMBEDDER, input=TEXTS[:2] * 100)
    assert np.array_equal([entry.embedding for entry in reply.data], np.tile(vectors[:2], (100, 1)))
    assert reply.usage.prompt_tokens == 100 * sum(map(len, ids))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"input": TEXTS},
            "input.4: This model's maximum context length is 256 tokens. However, this text has 802.",
        ),
        ({"input": []}, "input"),
        ({"input": [[]]}, "input.0"),
        ({"input": ["a", [1]]}, "input"),
        ({"input": [100257]}, "Send text instead"),
        ({"input": [10**4000]}, "token ids"),
        ({"input": ["a"] * (limits.SEQUENCES + 1)}, "at most 2048 texts"),
        ({"dimensions": 385}, "have 384"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"prompt_name": "other"}, "prompt_name"),
        ({"encoding_format": "int8"}, "encoding_format"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name(embedder, fields, words):
    reply = embedder.post("/v1/embeddings", json={"input": "a"} | fields)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_ollamas_routes_truncate_unless_told_not_to(embedder):
    vectors = embed(embedder, TEXTS, truncate=True)
    with ollama.Client(str(embedder.base_url), headers=dict(embedder.headers)) as client:
        assert np.array_equal(client.embed(EMBEDDER, TEXTS).embeddings, vectors)
        assert np.array_equal(client.embeddings(EMBEDDER, TEXTS[0]).embedding, vectors[0])
        assert client.embed(EMBEDDER, "").embeddings == [] and client.show(EMBEDDER).capabilities == [
            "embedding"
        ]
        with pytest.raises(ollama.ResponseError, match="context length is 256"):
            client.embed(EMBEDDER, TEXTS, truncate=False)


def test_keys_and_metrics_cover_embeddings(embedder):
    def prompt_tokens():
        lines = embedder.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith("vllm:prompt_tokens_total"))

    before = prompt_tokens()
    embed(embedder, ["a b", "c"])
    assert embedder.post("/v1/embeddings", json=ANY_ROUTE, headers={"authorization": ""}).status_code == 401
    assert prompt_tokens() - before == 7


def test_another_route_names_those_that_the_model_serves(embedder, reranker, http):
    for client, paths in (
        (embedder, ["/v1/embeddings", "/api/embed", "/api/embeddings"]),
        (reranker, ["/v1/rerank", "/v2/rerank", "/rerank", "/classify"]),
        (http, [*BODIES, "/api/chat", "/api/generate"]),
    ):
        for path in ROUTES:
            reply = client.post(path, json=BODIES.get(path, ANY_ROUTE))
            if path in paths:
                assert reply.is_success
            else:
                assert reply.status_code == 400 and f"It serves {', '.join(paths)}." in reply.text


def test_reranking_gives_the_cross_encoders_scores_in_order(reranker):
    def rerank(path, **fields):
        return reranker.post(path, json={"query": QUERY, "documents": TEXTS} | fields).json()

    expected = CrossEncoder(RERANKER, device="cpu").rank(QUERY, TEXTS)
    results = rerank("/v1/rerank", truncate=True)["results"]
    assert [result["index"] for result in results] == [entry["corpus_id"] for entry in expected]
    scores = [result["relevance_score"] for result in results]
    assert scores == pytest.approx([entry["score"] for entry in expected], abs=1e-4)
    assert results[0]["document"] == {"text": TEXTS[1]}
    objects = [{"text": text} for text in TEXTS]
    assert rerank("/v2/rerank", documents=objects, top_n=2, max_tokens_per_doc=4000)["results"] == results[:2]
    assert rerank("/rerank")["error"]["param"] == "documents.4"


def test_langchain_embeds_retrieves_and_reranks(embedder, reranker):
    script = Path(__file__).parents[1] / "clients" / "langchain_retrieval.py"
    urls = [str(embedder.base_url), str(reranker.base_url)]
    printed = run_isolated(urls, sys.executable, script, KEY, EMBEDDER, RERANKER, QUERY, *TEXTS[:4])
    assert printed.splitlines() == [TEXTS[1], TEXTS[3]]


def test_llm_classifies_as_transformers_does():
    texts = ["A lovely film.", "Dull, and far too long."]
    expected = pipeline("text-classification", CLASSIFIER, device="cpu", top_k=None)(texts)
    with LLM(CLASSIFIER) as llm:
        results = llm.classify(texts)
        assert llm.classify(texts[1]) == results[1:] and llm.classify([]) == []
        assert len(llm.classify(["a"] * (limits.SEQUENCES + 1))) == limits.SEQUENCES + 1
        with pytest.raises(ValueError, match=r"cannot embed\. It can classify"):
            llm.embed(texts)
    assert [result.label for result in results] == ["POSITIVE", "NEGATIVE"]
    for result, entries in zip(results, expected, strict=True):
        theirs = {entry["label"]: entry["score"] for entry in entries}
        assert result.probabilities == pytest.approx(theirs, abs=1e-4)


def test_llm_embeds_and_reranks_as_the_server_does(embedder, reranker):
    with LLM(EMBEDDER) as llm:
        options = {"truncate": True, "dimensions": 64}
        assert np.array_equal(llm.embed(TEXTS, **options), embed(embedder, TEXTS, **options))
        assert llm.embed([]).shape == (0, 384)
    with LLM(RERANKER) as llm:
        [best] = llm.rerank(QUERY, TEXTS[:4], top_n=1)
    served = reranker.post("/rerank", json={"query": QUERY, "documents": TEXTS[:4]}).json()["results"][0]
    assert (best.index, best.score) == (served["index"], served["relevance_score"])
