"""Access, fairness, disconnects and the lifecycle, over a scripted engine."""

import asyncio
import http.client as raw
import json
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from tailrace.server.api.app import PLAYGROUND
from tailrace.server.messages import Delta, EngineConfig, Progress
from tailrace.server.service import dispatcher, progress, throughput
from tailrace.server.service.blocking import BlockingService
from tailrace.server.service.metrics import Metrics
from tailrace.server.text import limits
from tailrace.server.text.request import Generation, Options, RequestError
from tests.api.scripted import BODIES, KEYS, MODEL, ScriptedEngine, eventually, scripted_server

NO_KEY = {"authorization": ""}
SECOND_KEY = {"authorization": "", "x-api-key": KEYS[1]}


def post_without_reading(http, path, body):
    connection = raw.HTTPConnection(http.base_url.host, http.base_url.port, timeout=30)
    connection.request(
        "POST", path, json.dumps(body), {"content-type": "application/json", "x-api-key": KEYS[0]}
    )
    return closing(connection)


def test_every_route_needs_a_key_but_probes_and_the_playground(http):
    public = {"/", "/health", "/metrics", *(f"/{file.name}" for file in PLAYGROUND.iterdir())}
    routes = {(min(route.methods), route.path) for route in http.server.config.app.routes}
    assert {("POST", "/tokenize"), ("GET", "/"), ("GET", "/openapi.json")} < routes
    for method, path in [*routes, ("GET", "/no/such/route"), ("POST", "/health/../tokenize")]:
        for headers in (NO_KEY, {"authorization": "Bearer wrong"}, NO_KEY | {"x-api-key": "é".encode()}):
            assert http.request(method, path, headers=headers).status_code == (
                200 if path in public else 401
            ), path


def test_web_pages_of_other_origins_are_kept_out_unless_allowed(http, folder):
    preflight = {"origin": "https://app.example", "access-control-request-method": "POST"} | NO_KEY
    assert "access-control-allow-origin" not in http.options("/v1/completions", headers=preflight).headers
    plain = http.post(
        "/v1/completions", content='{"prompt": "a"}', headers={"content-type": "text/plain; a=json"}
    )
    assert plain.status_code == 415
    with scripted_server(folder, allowed_origins=["https://app.example"]) as allowing:
        answer = allowing.options("/v1/completions", headers=preflight)
        assert answer.headers["access-control-allow-origin"] == "https://app.example"


def test_keys_and_salts_do_not_share_the_prefix_cache(http):
    for headers, salt in [({}, ""), ({}, ""), (SECOND_KEY, ""), ({}, "mine")]:
        http.post("/v1/completions", json={"prompt": "a", "cache_salt": salt}, headers=headers)
    first, again, *others = [request.cache_salt for request in http.engine.requests]
    assert first == again and len({first, *others}) == 3
    tenants = [request.tenant for request in http.engine.requests]
    assert tenants[0] == tenants[1] == tenants[3] != tenants[2]


def test_logs_have_request_ids_but_no_text_or_key(http, caplog):
    with caplog.at_level(logging.DEBUG, "tailrace"):
        own = http.post(
            "/v1/completions?private", json={"prompt": "private"}, headers={"x-request-id": "mine-1"}
        )
        http.post("/v1/completions", json={"prompt": "a", "model": "private"})
        made = http.get("/v1/models/private", headers={"x-request-id": "private words"})
        eventually(lambda: made.headers["x-request-id"] in caplog.text)
    assert own.headers["x-request-id"] == "mine-1" and "mine-1 /v1/completions 200" in caplog.text
    told = caplog.text + http.get("/metrics").text
    assert "private" not in told and KEYS[0] not in told


@pytest.mark.parametrize(
    ("ending", "body", "expected"),
    [
        ("stop", {}, r"200 .* prompt_tokens=3 cached_tokens=2 output_tokens=2 first_token_seconds=[\d.]+$"),
        ("error", {"stream": True}, r"200 .* output_tokens=1 .* error='Scripted.'"),
        ("stop", {"max_tokens": 10**6}, r"400 .* error=.max_tokens: This model's maximum context length"),
        ("stop", {"structured_outputs": {"regex": "(private"}}, r"400 .* error='structured_outputs: "),
    ],
)
def test_the_log_line_has_tokens_timing_and_the_cause_of_an_error(http, caplog, ending, body, expected):
    http.engine.say(" red fox", ending, cached=2)
    with caplog.at_level(logging.INFO, "tailrace"):
        http.post("/v1/completions", json={"prompt": [40] * 3} | body, headers={"x-request-id": "mine"})
        [line] = eventually(lambda: [line for line in caplog.messages if line.startswith("mine")])
    assert re.search(expected, line) and "private" not in line


def test_throughput_is_logged_only_while_there_is_work(caplog, monkeypatch):
    monkeypatch.setattr(throughput, "INTERVAL_SECONDS", 0.01)
    metrics = Metrics(MODEL)

    async def work_once():
        task = asyncio.create_task(throughput.log_throughput(metrics))
        await asyncio.sleep(0)
        metrics.output_tokens += 5
        await asyncio.sleep(0.1)
        task.cancel()

    with caplog.at_level(logging.INFO, "tailrace"):
        asyncio.run(work_once())
    [record] = caplog.records
    assert record.facts["prompt_tokens_per_second"] == 0 < record.facts["output_tokens_per_second"] <= 600


def test_a_long_stage_of_loading_keeps_telling_how_far_it_is(caplog, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    with caplog.at_level(logging.INFO, "tailrace"), progress.progress_log() as on_progress:
        on_progress(Progress("Loading weights", 0.4))
        eventually(lambda: caplog.text.count("Loading weights: 40%") > 1)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("said", ["", " red"], ids=["queued", "generating"])
def test_work_stops_when_the_client_leaves(http, path, stream, said):
    http.engine.say(said, ending=None)
    with post_without_reading(http, path, BODIES[path] | {"stream": stream}):
        [request] = eventually(lambda: http.engine.requests)
    assert eventually(lambda: http.engine.aborted) == [request.id]


def test_a_full_queue_refuses_its_own_key_only(http):
    http.engine.say("", ending=None)
    flood = {"prompt": ["a"] * 16, "n": limits.CHOICES}
    with (
        post_without_reading(http, "/v1/completions", flood),
        post_without_reading(http, "/v1/completions", flood),
    ):
        eventually(lambda: len(http.engine.requests) == limits.QUEUED_SEQUENCES)
        http.engine.say(" red")
        refused = http.post("/v1/completions", json={"prompt": "a", "stream": True})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert http.post("/v1/completions", json={"prompt": "a"}, headers=SECOND_KEY).is_success
    eventually(lambda: len(http.engine.aborted) == limits.QUEUED_SEQUENCES)
    assert http.post("/v1/completions", json={"prompt": "a"}).is_success


def test_one_keys_tokenizing_leaves_threads_for_another(http, monkeypatch):
    entered, go_on = [], threading.Event()

    def slow(body, frontend):
        entered.append(go_on.wait(30))
        return {}

    monkeypatch.setattr("tailrace.server.api.protocols.tokens.TokenizeBody.answer", slow)
    with ThreadPoolExecutor(40) as clients:
        flood = [clients.submit(http.post, "/tokenize", json={}) for _ in range(40)]
        assert http.post("/v1/completions", json={"prompt": "a"}, headers=SECOND_KEY).is_success
        assert http.get("/health").is_success and not entered
        go_on.set()
    assert all(answer.result().is_success for answer in flood)


def test_a_reader_that_falls_far_behind_is_dropped(http):
    http.engine.say("", ending=None)
    with post_without_reading(
        http, "/v1/completions", {"prompt": "a", "stream": True, "logprobs": 1}
    ) as slow:
        [request] = eventually(lambda: http.engine.requests)
        burst = Delta(request.id, (40,) * 4096, logprobs=((-1.0, ()),) * 4096)
        for _ in range(100):  # far more than the sockets hold
            http.engine.update(burst)
        eventually(lambda: http.engine.aborted)
        assert b"tokens behind the stream" in slow.getresponse().read()


def test_health_fails_while_the_engine_does_not_advance(http, monkeypatch):
    monkeypatch.setattr(dispatcher, "STALL_SECONDS", 0)
    http.engine.say("", ending=None)
    assert http.get("/health").is_success
    with post_without_reading(http, "/v1/completions", {"prompt": "a"}):
        eventually(lambda: http.get("/health").status_code == 503)
    eventually(lambda: http.get("/health").is_success)


def test_the_server_is_unavailable_until_warm(folder):
    with scripted_server(folder, warm=False) as http:
        for response in (http.get("/health"), http.post("/v1/completions", json={"prompt": "a"})):
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        http.engine.warm.set()
        eventually(lambda: http.get("/health").is_success)


def test_shutdown_lets_requests_finish_until_the_deadline(folder):
    with scripted_server(folder, drain_seconds=2) as http, ThreadPoolExecutor() as clients:
        http.engine.say(" red", ending=None)
        answers = []
        for _ in range(2):
            answers.append(clients.submit(http.post, "/v1/completions", json={"prompt": "a"}))
            eventually(lambda: len(http.engine.requests) == len(answers))
        http.server.should_exit = True
        eventually(lambda: not http.server.servers[0].is_serving())
        http.engine.update(Delta(http.engine.requests[0].id, (), "length"))
        with pytest.raises(httpx.ConnectError):
            http.get("/health")
        assert [answer.result().status_code for answer in answers] == [200, 503]


def test_threads_can_share_a_service_without_an_event_loop(folder):
    engine = ScriptedEngine()
    engine.warm.set()
    shared = BlockingService(engine, EngineConfig(str(folder)), [MODEL])
    shared.load()

    def generate(stream):
        job = shared.frontend.prepare(Generation(Options(), ["a"], stream=stream))
        return "".join(event.text for event in shared.iterate(job)), job.answers[0].text

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(generate, [True, False] * 20)) == [(" red fox",) * 2, ("", " red fox")] * 20
    engine.say("", ending=None)
    engine.die()
    with pytest.raises(RequestError, match="died"):
        generate(stream=True)
