"""Ollama's routes over a scripted engine, read by its own client."""

import json
import math

import ollama
import pytest
from langchain_core.messages import ToolMessage
from langchain_ollama import ChatOllama

from tailrace.server.api.http import delivery
from tailrace.server.api.protocols.ollama.body import OllamaChatBody
from tests.api.scripted import HELLO, KEYS, MODEL
from tests.text.vocabularies import tiny_tokenizer

CALLS = (
    "<think>Hm.</think>One moment."
    '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    '<tool_call>{"name": "now"}</tool_call>'
)


def weather(city: str):
    """Looks up the weather."""


def now():
    """Tells the time."""


@pytest.fixture
def client(http):
    with ollama.Client(str(http.base_url), headers={"authorization": f"Bearer {KEYS[0]}"}) as client:
        yield client


def prompt_sent(http):
    return tiny_tokenizer().decode(http.engine.requests[-1].prompt)


def test_chat_with_thinking_and_calls_whole_and_streamed(client, http):
    http.engine.say(CALLS)
    request = {"model": f"{MODEL}:latest", "messages": HELLO, "tools": [weather, now], "think": True}
    whole = client.chat(**request)
    *lines, last = client.chat(**request, stream=True)
    for messages in ([whole.message], [line.message for line in lines]):
        assert "".join(message.thinking or "" for message in messages) == "Hm."
        assert "".join(message.content for message in messages) == "One moment."
        calls = [call.function for message in messages for call in message.tool_calls or ()]
        assert [(call.name, call.arguments) for call in calls] == [("weather", {"city": "Oslo"}), ("now", {})]
    assert not any(line.done for line in lines)
    for end in (whole, last):
        assert (end.done, end.done_reason, end.model) == (True, "stop", MODEL)
        assert (end.prompt_eval_count, end.eval_count) == (
            len(http.engine.requests[0].prompt),
            len(http.engine.tokens),
        )
        assert end.total_duration == pytest.approx(
            end.load_duration + end.prompt_eval_duration + end.eval_duration, abs=5
        )

    results = [
        {"role": "tool", "tool_name": name, "content": text}
        for name, text in (("now", "N"), ("weather", "W"))
    ]
    client.chat(MODEL, [*HELLO, whole.message, *results], tools=[weather, now])
    assert "N from now" in prompt_sent(http) and "W from weather" in prompt_sent(http)


def test_langchain_streams_calls_and_sends_back_their_results(http):
    http.engine.say(CALLS)
    model = ChatOllama(
        model=MODEL,
        base_url=str(http.base_url),
        reasoning=True,
        client_kwargs={"headers": dict(http.headers)},
    )
    first, *rest = model.bind_tools([weather, now]).stream(HELLO)
    reply = sum(rest, first)
    assert (reply.text, reply.additional_kwargs["reasoning_content"]) == ("One moment.", "Hm.")
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == [
        ("weather", {"city": "Oslo"}),
        ("now", {}),
    ]
    assert reply.usage_metadata["output_tokens"] == len(http.engine.tokens)
    results = [ToolMessage(call["name"].upper(), tool_call_id=call["id"]) for call in reply.tool_calls]
    model.invoke([*HELLO, reply, *results])
    assert "NOW from now" in prompt_sent(http) and "WEATHER from weather" in prompt_sent(http)


def test_options_and_formats_are_the_other_protocols_fields(client, http):
    options = {"num_predict": 1, "top_k": 5, "repeat_penalty": 1.5, "seed": 3, "num_ctx": 8, "num_thread": 99}
    reply = client.chat(MODEL, HELLO, options=options, logprobs=True, top_logprobs=2)
    assert (reply.message.content, reply.done_reason, len(reply.logprobs[0].top_logprobs)) == (
        " red",
        "length",
        2,
    )
    sampling = http.engine.requests[-1].sampling
    assert (sampling.top_k, sampling.repetition_penalty, sampling.seed) == (5, 1.5, 3)
    assert (
        client.chat(MODEL, HELLO, options={"stop": ["fox"], "num_predict": 10**6}).message.content == " red "
    )

    schema = {"type": "array"}
    for form, constraint in (("json", {"json_object": True}), (schema, {"json": schema}), ("", None)):
        client.chat(MODEL, HELLO, format=form)
        http.post("/v1/chat/completions", json={"messages": HELLO, "structured_outputs": constraint})
        assert http.engine.requests[-2].grammar == http.engine.requests[-1].grammar


def test_generate_goes_through_the_template_unless_raw_and_remembers_its_context(client, http):
    *lines, last = client.generate(MODEL, "Hello", system="S", stream=True)
    assert "".join(line.response for line in lines) == " red fox"
    client.generate(MODEL, "Again", context=last.context)
    by_context = prompt_sent(http)
    turns = [("system", "S"), ("user", "Hello"), ("assistant", " red fox"), ("user", "Again")]
    client.chat(MODEL, [{"role": role, "content": content} for role, content in turns])
    assert by_context == prompt_sent(http)
    assert client.generate(MODEL, "Hello", raw=True).context is None and prompt_sent(http).endswith("Hello")


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/api/chat", {"model": "other", "messages": HELLO}, 404, "other"),
        ("/api/show", {"model": "", "name": "other"}, 404, "other"),
        ("/api/chat", {"messages": [HELLO[0] | {"images": ["aGk="]}]}, 400, "images are not supported"),
        ("/api/generate", {"prompt": "a", "images": ["aGk="]}, 400, "images are not supported"),
        ("/api/generate", {"prompt": "a", "context": [1, 99999]}, 400, "context"),
        ("/api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template"),
        ("/api/generate", {"prompt": "a", "options": {"mirostat": 1}}, 400, "mirostat"),
        ("/api/generate", {"prompt": "a", "options": []}, 400, "options"),
        ("/api/generate", {"prompt": "a", "format": "yaml"}, 400, "format"),
        ("/api/generate", {"prompt": "a", "keep_alive": "soon"}, 400, "keep_alive"),
        ("/api/generate", {"prompt": " fox" * 3000}, 400, "maximum context length"),
        ("/api/embed", {"input": "a"}, 400, "/api/chat"),
        ("/api/pull", {"model": "other"}, 404, "Not Found"),
    ],
)
def test_an_error_is_one_string(http, path, body, status, words):
    reply = http.post(path, json=body)
    assert reply.status_code == status and words in reply.json()["error"] and not http.engine.requests


def test_a_tools_picture_is_a_note(client, http):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
    client.chat(MODEL, [*HELLO, call, {"role": "tool", "content": "T", "images": [b"pixels"]}])
    assert "T\n[image omitted" in prompt_sent(http)


def test_a_stream_that_waits_or_fails_is_read_by_the_client(client, http, monkeypatch):
    http.engine.say(" red fox", ending="error")
    with pytest.raises(ollama.ResponseError, match="Scripted"):
        list(client.chat(MODEL, HELLO, stream=True))
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.005)
    http.engine.say("", ending=None)
    waiting = next(client.chat(MODEL, HELLO, stream=True))
    assert (waiting.message.content, waiting.done) == ("", False)


def test_a_body_needs_no_content_type_unless_a_web_page_sent_it(http):
    def post(path="/api/chat", **headers):
        return http.post(path, content=json.dumps({"messages": HELLO}), headers=headers)

    form = {"content-type": "application/x-www-form-urlencoded"}  # what `curl -d` says
    for reply in (post(), post(**form)):
        assert reply.headers["content-type"] == "application/x-ndjson"
        assert json.loads(reply.text.splitlines()[-1])["done"]
    for reply in (
        post(origin="https://example.com"),
        post(origin="null", **form),
        post("/v1/chat/completions"),
    ):
        assert reply.status_code == 415


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("1h30m", 5400), ("1.5s", 1.5), (300, 300), ("0", 0), (-1, math.inf), ("-1m", math.inf)],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert OllamaChatBody(keep_alive=given).keep_alive == seconds


def test_an_empty_request_only_loads_the_model(client, http):
    assert client.generate(MODEL).done_reason == client.chat(MODEL, []).done_reason == "load"
    assert not http.engine.requests


def test_the_catalogue_has_what_editors_look_for(client, http):
    assert [model.model for model in client.list().models] == [f"{MODEL}:latest", "alias:latest"]
    assert client.ps().models[0].context_length == 2048
    shown = client.show(f"{MODEL}:latest")
    assert shown.capabilities == ["completion", "tools", "thinking"] and ".Suffix" not in shown.template
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 2048
    assert shown.details.family == "llama" and http.post("/api/show", json={"name": MODEL}).is_success
    assert tuple(map(int, http.get("/api/version").json()["version"].split("."))) >= (0, 6, 4)
    assert http.post("/v1/completions", json={"model": f"{MODEL}:latest", "prompt": "a"}).is_success
    assert http.head("/").is_success  # how Ollama's command finds its server
