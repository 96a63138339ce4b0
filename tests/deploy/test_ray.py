import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import httpx
import openai
import psutil
import pytest
from pydantic import BaseModel

KEY = "secret"
HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"model": "tiny", "max_tokens": 8, "seed": 1}
ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 4000, "n": 16, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def cluster(chat_model, free_port):
    command = [sys.executable, Path(__file__).with_name("ray_cluster.py"), chat_model, str(free_port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen(command, env=os.environ | {"TAILRACE_API_KEY": KEY}, **pipes) as driver:
        assert "ready\n" in driver.stdout
        yield driver
        family = driver.children(recursive=True)
        driver.communicate()
    assert all(process.status() == "zombie" for process in psutil.wait_procs(family, timeout=10)[1])


@pytest.fixture(scope="module")
def client(cluster, free_port):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{free_port}/v1", api_key=KEY, max_retries=0, timeout=120)


def metric(client, session, name):
    """Of the replica that serves `session`."""
    text = httpx.get(
        str(client.base_url.join("/metrics")), headers={"x-session-id": session}, timeout=60
    ).text
    return sum(map(float, re.findall(rf"^{name}\S* (\S+)", text, re.MULTILINE)))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_openai_sdk_works_unchanged(client):
    class Verdict(BaseModel):
        answer: Literal["yes", "no"]

    assert [model.id for model in client.models.list()] == ["tiny"]
    whole = client.completions.create(prompt="Water", **SEEDED).choices[0].text
    chunks = client.completions.create(prompt="Water", stream=True, **SEEDED)
    assert whole and "".join(chunk.choices[0].text for chunk in chunks) == whole

    reply = client.chat.completions.create(messages=HELLO, **SEEDED).choices[0].message.content
    with client.chat.completions.stream(messages=HELLO, **SEEDED) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == reply
    with client.responses.stream(
        model="tiny", input="Hello", max_output_tokens=8, extra_body={"seed": 1}
    ) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == reply
    parsed = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, seed=1)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)


def test_errors_keys_and_limits_are_the_servers_own(client):
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.completions.create(prompt="a", temperature=-1, **SEEDED)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.APIStatusError, match="413"):
        client.completions.create(prompt="a" * 2**23, **SEEDED)


def test_conversations_spread_over_the_replicas_and_each_stays_with_its_prefix(client):
    def prompt_tokens_by_replica():
        names = ("process_start_time_seconds", "vllm:prompt_tokens_total")
        return dict(tuple(metric(client, str(session), name) for name in names) for session in range(24))

    before = prompt_tokens_by_replica()
    for number in range(24):
        messages = [{"role": "user", "content": f"{number} " + "and so on " * 50}]
        first = client.chat.completions.create(messages=messages, **SEEDED)
        messages += [first.choices[0].message, {"role": "user", "content": "More"}]
        second = client.chat.completions.create(messages=messages, **SEEDED)
        assert second.usage.prompt_tokens_details.cached_tokens >= 128
    assert all(tokens > before[replica] for replica, tokens in prompt_tokens_by_replica().items())


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_aborts_its_work(client, stream):
    finished = metric(client, "leaver", "vllm:request_success_total")
    generated = metric(client, "leaver", "vllm:generation_tokens_total")
    with suppress(openai.APITimeoutError):
        options = {
            "stream": stream,
            "timeout": 60 if stream else 1,
            "extra_headers": {"x-session-id": "leaver"},
        }
        with client.completions.create(**ENDLESS, **options) as chunks:
            next(chunks)
    wait_until(lambda: metric(client, "leaver", "vllm:generation_tokens_total") > generated)
    wait_until(lambda: metric(client, "leaver", "vllm:num_requests_running") == 0)
    assert metric(client, "leaver", "vllm:request_success_total") == finished


def test_serving_goes_on_when_a_replica_is_killed(cluster, client):
    def engines():
        found = []
        for process in cluster.children(recursive=True):
            with suppress(psutil.Error):
                if "tailrace.server.engine.processes.main" in process.cmdline():
                    found.append(process)
        return found

    def answers():
        return [
            client.completions.create(prompt=str(number), **SEEDED).choices[0].text for number in range(16)
        ]

    expected = answers()
    victim, _ = engines()
    victim.parent().kill()
    assert answers() == expected
    wait_until(lambda: victim not in engines() and len(engines()) == 2)
