"""How the routes treat a server's several models, which load when they are first needed."""

import json
import math

import anthropic
import ollama
import openai
import pytest

from tailrace.server.api.http import delivery
from tests.api.scripted import BODIES, HELLO, KEYS, ScriptedModel, ScriptedRegistry, eventually, serving


@pytest.fixture
def http(folder):
    with serving(
        ScriptedRegistry([ScriptedModel(folder, "first"), ScriptedModel(folder, "second:Q4")])
    ) as client:
        yield client


def states(http):
    return list(http.get("/health").json()["models"].values())


def test_describing_the_models_loads_none_and_a_request_loads_its_own(http):
    first, second = http.registry.models
    assert [(card["id"], card["state"]) for card in http.get("/v1/models").json()["data"]] == [
        ("first", "unloaded"),
        ("second:Q4", "unloaded"),
    ]
    assert [model["model"] for model in http.get("/api/tags").json()["models"]] == [
        "first:latest",
        "second:Q4",
    ]
    assert "thinking" in http.post("/api/show", json={"model": "second:Q4"}).json()["capabilities"]
    assert (
        http.post("/api/generate", json={"model": "first", "keep_alive": 0}).json()["done_reason"] == "unload"
    )
    assert http.get("/tokenizer_info", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert states(http) == ["unloaded", "unloaded"] and http.get("/api/ps").json() == {"models": []}

    second.engine.warm.set()
    for path, body in (
        BODIES | {"/tokenize": {"prompt": "a"}, "/api/chat": {"messages": HELLO, "keep_alive": -1}}
    ).items():
        assert http.post(path, json=body | {"model": "second:Q4"}).is_success
    assert states(http) == ["unloaded", "ready"] and second.keep_alives == [None] * 5 + [math.inf]
    assert [model["name"] for model in http.get("/api/ps").json()["models"]] == ["second:Q4"]
    first.engine.warm.set()
    assert http.post("/v1/responses", json={"input": "a"}).json()["model"] == "first"


def test_a_conversation_goes_on_with_another_model(http):
    for model in http.registry.models:
        model.engine.warm.set()
    earlier = http.post("/v1/responses", json={"input": "a"}).json()["id"]
    assert http.post(
        "/v1/responses", json={"model": "second:Q4", "input": "b", "previous_response_id": earlier}
    ).is_success


def test_a_stream_that_waits_for_its_model_is_kept_alive_and_then_answered_or_refused(http, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.005)
    url, long = str(http.base_url), [{"role": "user", "content": " fox" * 3000}]
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key=KEYS[0])
    claude = anthropic.Anthropic(base_url=url, api_key=KEYS[0])
    llama = ollama.Client(url, headers=dict(http.headers)).chat("first", long, stream=True)
    answered = gpt.chat.completions.create(model="first", messages=HELLO, stream=True)
    refused = {
        openai.APIError: gpt.chat.completions.create(model="first", messages=long, stream=True),
        openai.OpenAIError: gpt.responses.create(model="first", input=long, stream=True),
        anthropic.APIError: claude.messages.create(model="first", messages=long, max_tokens=1, stream=True),
        ollama.ResponseError: llama,
    }
    assert not next(llama).done and states(http)[0] == "loading"
    http.registry.models[0].engine.warm.set()
    assert "".join(chunk.choices[0].delta.content for chunk in answered) == " red fox"
    for error, stream in refused.items():
        with pytest.raises(error, match=r"maximum context length|prompt is too long"):
            list(stream)


def test_a_client_that_leaves_while_its_model_loads_starts_no_work(http, monkeypatch, caplog):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.005)
    caplog.set_level("INFO", "tailrace.access")
    engine = http.registry.models[0].engine
    with http.stream("POST", "/api/chat", json={"messages": HELLO}) as response:
        assert not json.loads(next(response.iter_lines()))["done"]
    eventually(lambda: "/api/chat" in caplog.text)
    engine.warm.set()
    assert http.post("/v1/completions", json={"prompt": "a"}).is_success and len(engine.requests) == 1
