"""Streams that wait, and replies that are large."""

import json
import threading

import pytest

from tailrace.server.api.http import delivery
from tailrace.server.api.protocols.completions import CompletionReply
from tailrace.server.messages import Delta
from tests.api.scripted import BODIES, HELLO, MODEL, eventually, sse


@pytest.fixture
def impatient(http, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.005)
    http.engine.say("", ending=None)


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_that_waits_sends_keep_alives(http, impatient, path):
    with http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        lines = filter(None, response.iter_lines())
        first = [next(lines) for _ in range(4)]
    assert set(first) == (
        {"event: ping", 'data: {"type":"ping"}'} if "messages" in path else {": keep-alive"}
    )
    eventually(lambda: http.engine.aborted)


def test_the_sdks_pass_over_keep_alives(gpt, claude, http, impatient):
    def answer_late():
        delta = Delta(http.engine.requests[-1].id, (40,), "length")
        threading.Timer(0.05, http.engine.update, [delta]).start()

    with gpt.chat.completions.stream(model=MODEL, messages=HELLO) as stream:
        answer_late()
        [text] = (event.delta for event in stream if event.type == "content.delta")
    with claude.messages.stream(model=MODEL, messages=HELLO, max_tokens=9) as stream:
        answer_late()
        assert stream.get_final_text() == text
    with gpt.responses.stream(model=MODEL, input="Hello") as stream:
        answer_late()
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == text


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_built_off_the_event_loop_and_reads_as_a_small_one(http, monkeypatch, stream):
    def choices(n):
        body = {"prompt": [40] * 1500, "echo": True, "logprobs": 2, "n": n, "max_tokens": 1, "stream": stream}
        reply = http.post("/v1/completions", json=body)
        found = (
            [chunk["choices"][0] for chunk in sse(reply)[:-1]]
            if stream
            else json.loads(reply.text)["choices"]
        )
        return [choice | {"index": 0} for choice in found]

    build, builders = CompletionReply._logprobs, []
    monkeypatch.setattr(
        CompletionReply,
        "_logprobs",
        lambda *given: builders.append(threading.current_thread()) or build(*given),
    )
    large = choices(8)
    elsewhere = set(builders)
    monkeypatch.setattr(delivery, "QUICK_ITEMS", 10**9)
    assert large == choices(1) * 8
    assert builders[-1] not in elsewhere
