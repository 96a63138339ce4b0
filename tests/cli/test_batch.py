import json
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tailrace.server.api.protocols.reply import write_json
from tailrace.server.batch.requests import read_requests
from tailrace.server.batch.results import Results, model_digest
from tailrace.server.messages import EngineConfig
from tailrace.server.text.request import RequestError
from tests.api.heavy import heavy_requests
from tests.cli.commands import command, run_tailrace

MESSAGES = [{"role": "user", "content": "Hello"}]


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode()


def read_results(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def test_a_bad_line_gets_an_error_and_the_rest_go_on(model, llm, tmp_path):
    lines = [
        b"\xef\xbb\xbf"
        + line("chat", "/v1/chat/completions", messages=MESSAGES, max_tokens=5, seed=1, model="any"),
        b"",
        b'{"custom_id": "cut',
        line("hot", prompt="a", temperature=-1),
        line("chat", prompt="a"),
        line("route", "/v1/images", input="a"),
        line("café", prompt="a").replace(b"\\u00e9", b"\xe9"),
        line("responses", "/v1/responses", input="Hello", max_output_tokens=5, seed=1, stream=True),
    ]
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_bytes(b"\r\n".join(lines))
    run = run_tailrace("batch", model, requests, results, "--speculation=off")
    assert run.returncode == 1 and "2 succeeded, 5 failed" in run.stderr

    replies = {one["custom_id"]: one["response"]["body"] for one in read_results(results) if one["response"]}
    [expected] = llm.chat(MESSAGES, max_tokens=5, seed=1)
    assert any(
        one.get("model_digest") == model_digest(EngineConfig(str(model))) for one in read_results(results)
    )
    assert replies["chat"]["choices"][0]["message"]["content"] == expected.text
    assert replies["responses"]["output"][0]["content"][0]["text"] == expected.text
    errors = sorted(one["error"]["message"] for one in read_results(results) if one["error"])
    causes = {3: "not valid JSON", 4: "temperature", 5: "line 1 has the same", 6: "url", 7: "UTF-8"}
    for message, (number, cause) in zip(errors, causes.items(), strict=True):
        assert message.startswith(f"Line {number}: ") and cause in message


def test_a_rerun_tries_the_failed_lines_and_counts_them(model, tmp_path):
    awkward = heavy_requests()
    lines = [
        *(
            line(name, awkward[name][0], **awkward[name][1])
            for name in ("lone surrogate", "600 levels", "4,300 digits")
        ),
        line("long", prompt=[40] * 300, max_tokens=1),
        line("short", prompt="a"),
    ]
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_bytes(b"\n".join(lines))
    arguments = ["batch", model, requests, results, "--speculation=off"]
    assert run_tailrace(*arguments, "--max-model-len=256").returncode == 1
    before = {one["custom_id"]: one for one in read_results(results)}
    assert len(before) == 5 and before["long"]["error"] and before["short"]["response"]
    assert "server_error" not in results.read_text()

    again = run_tailrace(*arguments)
    after = read_results(results)
    assert [one["custom_id"] for one in after if one not in before.values()] == ["long"] and len(after) == 5
    failed = sum(bool(one["error"]) for one in after)
    assert again.returncode == 1 and f"1 succeeded, {failed} failed" in again.stderr


def test_a_file_of_version_1_resumes_whole_but_not_with_another_model(model, tmp_path, monkeypatch):
    """The first release wrote it: `tailrace batch tiny-model requests.jsonl results.jsonl`."""
    shutil.copytree(Path(__file__).with_name("batch_version_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    for name in ("tiny-model", "other-model"):
        shutil.copytree(model, name)
    requests, results = Path("requests.jsonl"), Path("results.jsonl")
    old = results.read_bytes()
    requests.write_bytes(requests.read_bytes() + line("new", prompt="a"))

    refused = run_tailrace("batch", "other-model", requests, results)
    assert refused.returncode == 1 and "another model" in refused.stderr and results.read_bytes() == old
    resumed = run_tailrace("batch", tmp_path / "tiny-model", requests, results, "--speculation=off")
    assert "1 succeeded, 2 failed, 4 were done before" in resumed.stderr
    assert json.loads(results.read_bytes().removeprefix(old))["custom_id"] == "new"


def test_a_model_is_known_by_its_weights_wherever_it_lies(model, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    digest = model_digest(EngineConfig(str(model)))
    assert model_digest(EngineConfig(str(moved))) == digest
    weights = (moved / "model.safetensors").read_bytes()
    (moved / "model.safetensors").write_bytes(weights[:-100_000] + bytes(100_000))
    others = [EngineConfig(str(moved)), EngineConfig(str(model), quantization="int4")]

    answer = {
        "id": "batch_req_1",
        "response": {"body": {"model": "a"}},
        "error": None,
        "model_digest": digest,
    }
    (tmp_path / "out").write_bytes(b"\xef\xbb\xbf\r\n" + write_json(answer))  # as an editor may save it
    with Results.open(tmp_path / "out") as results:
        with pytest.raises(RequestError, match="Another run"), Results.open(tmp_path / "out"):
            pass
        results.check_model("b", digest)
        for other in others:
            with pytest.raises(RequestError, match="another model"):
                results.check_model("a", model_digest(other))


def test_a_run_whose_engine_dies_resumes_and_loses_nothing(model, llm, tmp_path):
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    prompts = [f"Number {number}" for number in range(40)]
    requests.write_bytes(b"\n".join(line(prompt, prompt=prompt, max_tokens=24, seed=2) for prompt in prompts))
    arguments = ["batch", model, requests, results, "--speculation=off"]
    with psutil.Popen(command(*arguments, "--max-num-seqs=1"), stderr=subprocess.PIPE, text=True) as first:
        while first.poll() is None and not (results.exists() and results.stat().st_size):
            time.sleep(0.005)
        first.children()[0].kill()
        assert "The engine was killed" in first.communicate()[1]
    kept = results.read_bytes()
    results.write_bytes(kept + kept[:50])  # as a power cut would leave it

    assert run_tailrace(*arguments).returncode == 0
    assert results.read_bytes().startswith(kept)
    answers = [
        (one["custom_id"], one["response"]["body"]["choices"][0]["text"]) for one in read_results(results)
    ]
    expected = [answer.text for answer in llm.generate(prompts, max_tokens=24, seed=2)]
    assert sorted(answers) == sorted(zip(prompts, expected, strict=True))


def test_a_line_keeps_its_id_when_it_moves_and_loses_it_when_edited(tmp_path):
    def ids(*lines):
        (tmp_path / "in").write_bytes(b"".join(lines))
        return [request.id for request in read_requests(tmp_path / "in")]

    a, b = ids(line("a"), b"\n", line("b"))
    edited, moved, copy = ids(b"\r\n", line("b", prompt="x"), b"\r\n", line("a"), b"\r\n", line("a"))
    assert moved == a and len({a, b, edited, copy}) == 4


def test_a_file_that_holds_no_results_is_left_alone(tmp_path):
    (tmp_path / "in").write_bytes(line("a"))
    with (
        pytest.raises(RequestError, match=r"Line 1 of .* is not a batch result"),
        Results.open(tmp_path / "in"),
    ):
        pass
    assert (tmp_path / "in").read_bytes() == line("a")
