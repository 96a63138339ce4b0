"""What a client can do with a bare socket, over a scripted engine."""

import json
import re
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

from tailrace.server.messages import Delta
from tailrace.server.text import limits
from tests.api.scripted import KEYS, eventually, scripted_server
from tests.programs import program

HEALTH = b"GET /health HTTP/1.1\r\nhost: a\r\n"
H2C = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
POST = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n"
POST += b"x-api-key: %b\r\n" % KEYS[0].encode()
LAST = HEALTH + b"connection: close\r\n\r\n"


def post(headers=b"", padding=0, **fields):
    body = json.dumps({"prompt": "a"} | fields).encode() + b" " * padding
    return POST + headers + b"content-length: %d\r\n\r\n%b" % (len(body), body)


def connect(http, sent=b""):
    client = socket.create_connection((http.base_url.host, http.base_url.port), timeout=30)
    client.sendall(sent)
    return client


def read_to_end(client):
    received = bytearray()
    with suppress(ConnectionResetError):
        while data := client.recv(1 << 16):
            received += data
    return bytes(received)


def statuses(received):
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", received)]


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (HEALTH + b"a: " + b"a" * 50_000_000, 431),
        (HEALTH + b"a: " + b"a" * limits.HEAD_BYTES + b"\r\n\r\n", 431),
        (HEALTH + b"a:\r\n" * limits.HEADERS + b"\r\n", 431),
        (b"GET /" + b"a" * 1_000_000, 431),
        (b"\r\n" * 1_000_000, 431),
        (POST + b"transfer-encoding: chunked\r\n\r\n0\r\na: " + b"a" * 1_000_000, 431),
        (b"CONNECT a:1 HTTP/1.1\r\nhost: a\r\n\r\n", 405),
        (b"\x16\x03\x01", 400),
    ],
    ids=["50 MB", "just past", "count", "url", "blank lines", "trailer", "connect", "tls"],
)
def test_a_bad_head_is_refused_with_a_reason(http, sent, status):
    with connect(http) as client:
        with suppress(ConnectionError):  # the server does not listen for long
            client.sendall(sent)
        received = client.recv(4096)
    assert statuses(received) == [status] and b'"message"' in received


def test_a_head_within_the_limit_is_answered_again_and_again(http):
    large = HEALTH + b"cookie: " + b"a" * (limits.HEAD_BYTES - 100) + b"\r\n\r\n"
    with connect(http, large * 3 + LAST) as client:
        assert statuses(read_to_end(client)) == [200] * 4


@pytest.mark.parametrize("piece", [7, 1 << 20])
def test_a_request_that_offers_an_upgrade_keeps_its_body_and_connection(http, piece):
    chunked = POST + H2C + b'transfer-encoding: chunked\r\n\r\nf\r\n{"prompt": "a"}\r\n0\r\n\r\n'
    sent = post(H2C) + chunked + HEALTH + H2C + b"\r\n" + LAST
    with connect(http) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(sent), piece):
            client.sendall(sent[start : start + piece])
            time.sleep(0.001)
        received = read_to_end(client)
    assert statuses(received) == [200] * 4 and received.count(b" red fox") == 2


def test_curl_offering_http2_gets_its_answer(http):
    body = json.dumps({"prompt": "a"}) + " " * 2_000_000  # large enough that curl waits for 100 Continue
    headers = ["-H", f"x-api-key: {KEYS[0]}", "-H", "content-type: application/json"]
    command = [program("curl"), "-s", "--noproxy", "*", "--http2", *headers, "-d@-"]
    reply = subprocess.check_output([*command, f"{http.base_url}/v1/completions"], input=body, text=True)
    assert json.loads(reply)["choices"][0]["text"] == " red fox"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "behind",
    [post(), post(padding=4_000_000), LAST[:20], post() * 1000, b"nonsense"],
    ids=["one", "large", "part", "many", "invalid"],
)
def test_work_stops_when_a_client_pipelines_and_leaves(http, stream, behind):
    http.engine.say(" red", ending=None)
    with connect(http, post(stream=stream)) as client:
        [request] = eventually(lambda: http.engine.requests)
        client.sendall(behind)
    assert eventually(lambda: http.engine.aborted) == [request.id]
    assert http.get("/health").is_success and len(http.engine.requests) == 1


def test_a_pipeline_that_is_too_long_ends_with_a_close(http):
    with connect(http, (HEALTH + b"\r\n") * 200) as client:
        received = read_to_end(client)
    assert statuses(received) == [200] * (limits.PIPELINED_REQUESTS + 1) and b"connection: close" in received


def test_idle_and_slow_senders_time_out_but_a_slow_answer_does_not(http, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_SECONDS", 1)
    monkeypatch.setattr(limits, "IDLE_SECONDS", 1)
    http.engine.say(" red", ending=None)
    with ExitStack() as stack:
        patient = stack.enter_context(connect(http, post(b"connection: close\r\n")))
        [request] = eventually(lambda: http.engine.requests)
        for sent in (b"", HEALTH + b"\r\n"):
            stack.callback(read_to_end, stack.enter_context(connect(http, sent)))
        unfinished = [HEALTH + b"a: ", post(padding=9999)[:-9999], HEALTH + b"content-length: 9999\r\n\r\n"]
        dripping = [stack.enter_context(connect(http, sent)) for sent in unfinished]

        def all_are_cut():
            for client in list(dripping):
                try:
                    client.send(b" ")
                except ConnectionError:
                    dripping.remove(client)
            return not dripping

        eventually(all_are_cut)
        http.engine.update(Delta(request.id, (), "stop"))
        assert statuses(read_to_end(patient)) == [200]


def test_a_client_that_reads_nothing_is_cut_off(http, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.1)
    with connect(http, post(prompt=[40] * 1000, n=128, echo=True, logprobs=1, max_tokens=1) * 4) as client:
        port = client.getsockname()[1]
        eventually(lambda: http.engine.requests)
        eventually(lambda: all(one.client[1] != port for one in list(http.server.server_state.connections)))


def test_idle_connections_give_way_and_do_not_hold_up_shutdown(folder, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 8)
    monkeypatch.setattr(limits, "REQUEST_SECONDS", 600)
    with scripted_server(folder, drain_seconds=600) as http, ExitStack() as stack:
        http.engine.say(" red", ending=None)
        busy = stack.enter_context(connect(http, post()))
        [request] = eventually(lambda: http.engine.requests)
        idle = [stack.enter_context(connect(http, sent)) for sent in (b"", HEALTH, post()[:-1]) * 10]
        assert read_to_end(idle[-8]) == b""
        assert http.get("/health").is_success and len(http.server.server_state.connections) <= 8

        http.server.should_exit = True
        assert not any(map(read_to_end, idle))
        http.engine.update(Delta(request.id, (), "stop"))
        assert statuses(read_to_end(busy)) == [200]


@pytest.mark.parametrize(
    "body", [{"prompt": "a", "user": "a" * 600_000}, {"prompt": [[40] * 1000] * 12}], ids=["bytes", "tokens"]
)
def test_one_key_cannot_fill_memory_with_open_requests(folder, monkeypatch, body):
    monkeypatch.setattr(limits, "OPEN_BYTES", 1_000_000)
    with scripted_server(folder) as http:
        http.engine.say("", ending=None)
        with connect(http, post(**body)):
            eventually(lambda: http.engine.requests)
            http.engine.say(" red")
            assert http.post("/v1/completions", json=body).status_code == 429
            second_key = {"authorization": f"Bearer {KEYS[1]}"}
            assert http.post("/v1/completions", json=body, headers=second_key).is_success
        eventually(lambda: http.post("/v1/completions", json=body).is_success)
