"""How `tailrace serve` starts and ends."""

import json
import re
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import trustme
import typer

from tailrace.server.cli.serve import api_keys, claim_port
from tailrace.server.messages import EngineError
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


def test_a_port_is_taken_from_the_moment_that_it_is_claimed():
    with claim_port("127.0.0.1", 0) as first, pytest.raises(EngineError, match="already in use"):
        claim_port(*first.getsockname())


def test_a_keyless_server_on_loopback_answers_only_for_its_own_names(tiny_server):
    def status(host):
        return httpx.get(f"{tiny_server.url}/v1/models", headers={"host": host}).status_code

    own = ["localhost", "LOCALHOST.:1", "a.localhost", "127.0.0.1:80", "[::1]:8000", "0.0.0.0"]
    foreign = ["rebound.example", "localhost.example:80", "127.0.0.1.example", "notlocalhost", "[::1].a"]
    assert {*map(status, own)} == {200} and {*map(status, foreign)} == {403}
    assert "--allowed-hosts" in tiny_server.log


def test_the_images_command_makes_a_key_and_takes_a_model_cards_flags(folder, tmp_path):
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    _, _, *entry = json.loads(re.search(r"ENTRYPOINT (.*)", dockerfile)[1])
    (tmp_path / "generation_config.json").write_text('{"do_sample": false}')
    card = f"""--host 127.0.0.1 --allowed-hosts *.example --served-model-name a b -tp 1 --trust-remote-code
        --enable-auto-tool-choice --tool-call-parser hermes --max-model-len 5k --generation-config {tmp_path}
        --hf-overrides.max_position_embeddings 6000 --default-chat-template-kwargs {{"word":"Hello"}}"""
    with running_server(folder, *entry, *SMALL, *card.split(), "--chat-template={{ word }}") as server:
        [key] = re.findall(r"sk-\w{32,}", server.log)
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
        with httpx.Client(base_url=server.url, headers={"x-api-key": key, "host": "a.example"}) as client:
            cards = client.get("/v1/models").json()["data"]
            assert [(card["id"], card["max_model_len"]) for card in cards] == [("a", 5000), ("b", 5000)]
            assert client.get("/v1/models", headers={"host": "a.test"}).status_code == 403
            greedy = client.post("/v1/completions", json={"prompt": "a", "n": 4}).json()["choices"]
            assert len({choice["text"] for choice in greedy}) == 1
            for variables, expected in [({}, "Hello"), ({"word": "a"}, "a")]:
                body = {"messages": HELLO, "return_token_strs": True, "chat_template_kwargs": variables}
                assert client.post("/tokenize", json=body).json()["token_strs"] == [expected]
        assert server.log.count(key) == server.log.count("--trust-remote-code") == 1


def test_a_key_is_made_only_if_none_is_given_or_refused():
    assert api_keys(["mine"], required=True) == ["mine"] and api_keys(None, required=False) == []
    with pytest.raises(typer.BadParameter):
        api_keys(["mine"], required=False)


def test_a_template_is_a_file_or_the_text_itself(tmp_path):
    assert ModelChoice.of("m", chat_template="{{ a }}" * 100).text_settings().chat_template == "{{ a }}" * 100
    (tmp_path / "wide.jinja").write_text("{{ a }}", encoding="utf-16")
    for name in ("missing.jinja", "wide.jinja"):
        with pytest.raises(EngineError, match=name):
            ModelChoice.of("m", chat_template=str(tmp_path / name)).text_settings()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tailrace", "serve", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "--port" in run.stdout and not imported & {"torch", "transformers", "fastapi", "numpy"}
