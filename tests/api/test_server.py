"""The real server on a tiny random model, under awkward input and load."""

import asyncio
import json
import random
import resource
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import httpx
import jsonschema
import psutil
import pytest

from tests.api.heavy import heavy_requests, near_limits
from tests.api.oversized import oversized
from tests.api.schemas import random_schema
from tests.api.scripted import eventually
from tests.text.driving import CONTEXT
from tests.text.vocabularies import tiny_tokenizer

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc")


@pytest.fixture(scope="module")
def client(tiny_server):
    with httpx.Client(
        base_url=tiny_server.url, headers={"content-type": "application/json"}, timeout=60
    ) as client:
        yield client
    assert "Traceback" not in tiny_server.log


def complete(client, **body):
    return client.post("/v1/completions", json=body).raise_for_status().json()


def gauge(client, name):
    [line] = (line for line in client.get("/metrics").text.splitlines() if line.startswith(f"vllm:{name}"))
    return float(line.split()[-1])


def is_idle(client):
    return not any(
        gauge(client, name) for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage")
    )


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": ""},
        {"temperature": 1e-4},
        {"temperature": 1e-300, "top_p": 0, "top_k": 10**40, "seed": -(10**40)},
        {"temperature": 100, "min_p": 1, "repetition_penalty": 0.01, "logit_bias": {"40": -100}},
        {"max_tokens": 0},
        {"max_tokens": 0, "echo": True, "logprobs": 0},
        {"prompt": [40] * CONTEXT, "max_tokens": 0, "echo": True, "logprobs": 20},
        {"prompt": [tiny_tokenizer().size + 1], "echo": True, "logprobs": 5},
        {"structured_outputs": {"regex": ""}},
        {"structured_outputs": {"choice": ["a"]}, "min_tokens": 5, "ignore_eos": True},
    ],
)
def test_no_request_stops_the_engine(client, body):
    assert complete(client, **{"prompt": "Hello"} | body)["choices"][0]["finish_reason"] in ("stop", "length")
    assert complete(client, prompt="Hello", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2


def test_padding_ids_are_never_sampled(client):
    favour_padding = {str(tiny_tokenizer().size + extra): 100 for extra in range(60)}
    [choice] = complete(client, prompt="a", logit_bias=favour_padding, logprobs=0)["choices"]
    assert "" not in choice["logprobs"]["tokens"]


def test_scoring_gives_the_greedy_token_its_own_logprob_again_and_again(client):
    prompt = list(range(40, 100))
    [first, again] = (complete(client, prompt=prompt, echo=True, logprobs=1, temperature=0) for _ in range(2))
    assert first["choices"] == again["choices"]
    logprobs = first["choices"][0]["logprobs"]
    for top, logprob in zip(logprobs["top_logprobs"][60:], logprobs["token_logprobs"][60:], strict=True):
        assert logprob == max(value for label, value in top.items() if label)  # padding has no label


def test_200_schemas_give_valid_output_or_name_the_keyword(client):
    # A random model needs a push to end its strings and numbers.
    closers = {str(tiny_tokenizer().encode(text)[0]): 6 for text in '"]},'} | {"3": 6}

    def attempt(seed):
        schema, hard = random_schema(random.Random(seed))
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        body = {
            "prompt": "a",
            "max_tokens": 2000,
            "response_format": form,
            "seed": seed,
            "logit_bias": closers,
        }
        reply = client.post("/v1/completions", json=body).json()
        if "error" in reply:
            assert any(keyword in reply["error"]["message"] for keyword in hard), (schema, reply)
            return False
        value = json.loads(reply["choices"][0]["text"])
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker(["date", "uuid", "ipv4"]))
        return True

    with ThreadPoolExecutor(16) as clients:
        assert 150 < sum(clients.map(attempt, range(200))) < 200


@pytest.fixture
def capped_memory(tiny_server):
    """The front end's allocations fail once it has grown by 400 MiB."""
    process = psutil.Process(tiny_server.process.pid)
    uncapped = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 400 * 2**20, uncapped[1]))
    yield
    process.rlimit(psutil.RLIMIT_DATA, uncapped)


@linux_only
def test_fields_near_their_limits_combine_without_harm(client, capped_memory):
    cases = [near_limits(random.Random(seed), CONTEXT, tiny_tokenizer().size) for seed in range(40)]
    statuses = Counter()
    for number, (path, body) in enumerate(cases):
        response = client.post(path, json=body)
        assert response.status_code in (200, 400), (number, response.text)
        statuses[response.status_code] += 1
    assert statuses[200] > 10 and statuses[400] > 5
    eventually(lambda: is_idle(client))


@linux_only
@pytest.mark.parametrize("name", heavy_requests())
def test_a_heavy_request_is_answered_or_refused_within_the_cap(client, capped_memory, name):
    path, body = heavy_requests(length=CONTEXT - 8)[name]
    response = client.post(path, json=body)
    refusable = name in ("echo of 10 prompts", "lone surrogate", "600 levels", "4,300 digits")
    assert response.status_code in ((200, 400) if refusable else (200,)), response.text[:300]
    eventually(lambda: is_idle(client))


@linux_only
def test_each_limit_refuses_under_a_cap_on_memory_and_time(client, capped_memory):
    for name, path, body, status, word in oversized():
        response = client.post(path, content=body)
        assert (response.status_code, word in response.text) == (status, True), (name, response.text)
    unannounced = client.post("/v1/completions", content=(b" " * (1 << 20) for _ in range(9)))
    assert unannounced.status_code == 413
    assert complete(client, prompt="a", structured_outputs={"choice": ["yes"]})["choices"][0]["text"] == "yes"


def test_1000_streams_stay_open_and_their_pages_return(client, tiny_server):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000), most))
    body = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True, "stream": True}

    children = psutil.Process(tiny_server.process.pid).children()
    [engine] = (child for child in children if "tailrace.server.engine.processes.main" in child.cmdline())

    async def hold_open():
        async with aiohttp.ClientSession(tiny_server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            engine.suspend()  # or the first streams could end before the last are open
            try:
                streams = await asyncio.gather(
                    *(session.post("/v1/completions", json=body) for _ in range(1000))
                )
            finally:
                engine.resume()
            assert {stream.status for stream in streams} == {200}
            eventually(
                lambda: gauge(client, "num_requests_running") + gauge(client, "num_requests_waiting") == 1000
            )
            assert client.get("/health").is_success
            for stream in streams:
                stream.close()

    asyncio.run(hold_open())
    eventually(lambda: is_idle(client))


def test_schemathesis_finds_no_server_error(client, tiny_server, tmp_path):
    options = [
        "--checks=not_a_server_error",
        "--phases=fuzzing",
        "--max-examples=15",
        "--seed=1",
        "--no-color",
    ]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{tiny_server.url}/openapi.json", *options]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0 and "passed" in run.stdout, run.stdout + run.stderr


@linux_only
def test_the_front_end_does_not_load_torch(tiny_server):
    assert "libtorch" not in Path(f"/proc/{tiny_server.process.pid}/maps").read_text()
