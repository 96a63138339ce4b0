"""One real server with a chat model, an embedder and a reranker."""

import httpx
import numpy as np
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.api.scripted import eventually
from tests.servers import running_server

MODELS = [
    {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "name": "chat", "speculation": "off"},
    {"model": "sentence-transformers/all-MiniLM-L6-v2", "name": "embed"},
    {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "name": "rerank"},
]
QUESTION = "What colour is the door of the lighthouse?"
DOCUMENTS = [
    "Bread needs flour, water and yeast.",
    "The lighthouse was built in 1874.",
    "The door of the lighthouse is purple.",
    "Trains leave every hour.",
]


def test_one_server_embeds_reranks_and_answers_and_outlives_an_engine(tmp_path):
    (tmp_path / "team.yaml").write_text(yaml.dump({"max-model-len": "2k", "models": MODELS}))
    with (
        running_server(f"--config={tmp_path}/team.yaml", "--memory-budget=3G") as server,
        httpx.Client(base_url=server.url, timeout=300) as client,
    ):

        def post(path, **body):
            return client.post(path, json=body).raise_for_status().json()

        embedded = post("/v1/embeddings", model="embed", input=[QUESTION, *DOCUMENTS])["data"]
        question, *vectors = (np.array(one["embedding"]) for one in embedded)
        near = [DOCUMENTS[index] for index in np.argsort(-(vectors @ question))[:2]]
        best = near[post("/v1/rerank", model="rerank", query=QUESTION, documents=near)["results"][0]["index"]]
        chat = {
            "messages": [{"role": "user", "content": f"{best}\n{QUESTION}"}],
            "temperature": 0,
            "max_tokens": 20,
        }
        answer = post("/v1/chat/completions", **chat)["choices"]
        assert "purple" in answer[0]["message"]["content"]

        cards = client.get("/v1/models").json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [
            ("chat", 2000),
            ("embed", 512),
            ("rerank", 512),
        ]
        assert (
            client.post("/v1/embeddings", json={"model": MODELS[1]["model"], "input": "a"}).status_code == 404
        )
        families = {
            one.name: one.samples for one in text_string_to_metric_families(client.get("/metrics").text)
        }
        assert {sample.labels["model_name"] for sample in families["vllm:prompt_tokens"] if sample.value} == {
            "chat",
            "embed",
            "rerank",
        }

        _, embedder, _ = sorted(psutil.Process(server.process.pid).children(), key=psutil.Process.create_time)
        embedder.kill()
        eventually(lambda: client.get("/health").json()["models"]["embed"] != "ready")
        assert post("/v1/chat/completions", **chat)["choices"] == answer
        assert post("/v1/embeddings", model="embed", input=QUESTION)["data"][0] == embedded[0]
    assert server.process.returncode == 0
