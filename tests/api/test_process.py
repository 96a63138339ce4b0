"""How `tailrace serve` starts and ends."""

import json
import socket
import ssl
import subprocess
import sys

import httpx
import psutil
import pytest
import trustme

from tailrace.server.messages import EngineConfig, EngineError
from tailrace.server.service.choice import ModelChoice
from tests.api.scripted import HELLO, eventually
from tests.servers import running_server

ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True, "n": 8}
SMALL = ("--max-num-seqs=1", "--speculation=off")


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(has_ended, processes)))


def test_when_the_engine_dies_clients_get_an_error_and_the_server_fails(folder):
    with running_server(folder, *SMALL) as server:
        [engine] = psutil.Process(server.process.pid).children()
        with httpx.stream("POST", f"{server.url}/v1/completions", json=ENDLESS, timeout=30) as stream:
            engine.kill()
            last = stream.read().split(b"data: ")[-1]
        assert "killed by signal 9" in json.loads(last)["error"]["message"]
        assert server.process.wait(30) == 1
        assert server.log.endswith("Error: The engine was killed by signal 9.\n")


def test_when_the_front_end_is_killed_nothing_is_left(folder):
    with running_server(folder, *SMALL) as server:
        body = ENDLESS | {"structured_outputs": {"regex": "a{3000}"}}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=30) as stream:
            children = psutil.Process(server.process.pid).children(recursive=True)
            server.process.kill()
            with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                stream.read()
        assert len(children) == 2 and have_ended(children)


def test_tls_json_logs_a_template_file_and_sigterm(folder, tmp_path):
    authority, certificate, template = trustme.CA(), tmp_path / "server.pem", tmp_path / "chat.jinja"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    authority.configure_trust(trust := ssl.create_default_context())
    template.write_bytes("Hello\r\n{{ messages[0].content }}\r\n".encode("utf-8-sig"))
    flags = [
        f"--ssl-certfile={certificate}",
        f"--chat-template={template}",
        "--json-logs",
        "--shutdown-timeout=60",
    ]
    with (
        running_server(folder, *SMALL, *flags) as server,
        httpx.Client(base_url=server.url, verify=trust) as client,
    ):
        counted = client.post("/tokenize", json={"messages": HELLO, "return_token_strs": True})
        assert counted.json()["token_strs"] == ["Hello", "\n", "Hello"]
        children = psutil.Process(server.process.pid).children()
        with client.stream("POST", "/v1/completions", json=ENDLESS | {"n": 1}) as stream:
            for process in (server.process, *children):  # as a service manager signals the whole group
                process.terminate()
            assert stream.read().endswith(b"data: [DONE]\n\n")
        client.close()  # the drain waits for a TLS peer to answer the closing alert
        assert server.process.wait(30) == 0 and have_ended(children)
        lines = [json.loads(line) for line in server.log.splitlines()]
    assert any(
        line.get("request_id") == counted.headers["x-request-id"] and line["status"] == 200 for line in lines
    )


def test_start_up_mistakes_get_one_sentence(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            f"--port={taken.getsockname()[1]}": "Cannot listen on 127.0.0.1",
            "--ssl-certfile=missing.pem": "Cannot use the certificate",
            f"--tokenizer={folder / 'config.json'}": "is a file",
        }
        for flag, words in mistakes.items():
            with running_server(folder, flag, wait=False) as server:
                assert server.process.wait(60) == 1
                assert words in server.log and server.log.count("\n") == 1


def test_a_template_is_a_file_or_the_text_itself(tmp_path):
    assert ModelChoice(EngineConfig("m"), template="{{ a }}" * 100).chat_template == "{{ a }}" * 100
    (tmp_path / "wide.jinja").write_text("{{ a }}", encoding="utf-16")
    for name in ("missing.jinja", "wide.jinja"):
        with pytest.raises(EngineError, match=name):
            _ = ModelChoice(EngineConfig("m"), template=str(tmp_path / name)).chat_template


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tailrace", "serve", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "--port" in run.stdout and not imported & {"torch", "transformers", "fastapi", "numpy"}
