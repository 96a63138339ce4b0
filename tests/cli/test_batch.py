import json
import subprocess
import time

import psutil
import pytest

from tailrace.server.batch import read_requests, recover_results
from tailrace.server.text.request import RequestError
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
        line("route", "/v1/embeddings", input="a"),
        line("café", prompt="a").replace(b"\\u00e9", b"\xe9"),
        line("responses", "/v1/responses", input="Hello", max_output_tokens=5, seed=1, stream=True),
    ]
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_bytes(b"\r\n".join(lines))
    run = run_tailrace("batch", model, requests, results, "--speculation=off")
    assert run.returncode == 1 and "2 succeeded, 5 failed" in run.stderr

    replies = {one["custom_id"]: one["response"]["body"] for one in read_results(results) if one["response"]}
    [expected] = llm.chat(MESSAGES, max_tokens=5, seed=1)
    assert replies["chat"]["choices"][0]["message"]["content"] == expected.text
    assert replies["responses"]["output"][0]["content"][0]["text"] == expected.text
    errors = sorted(one["error"]["message"] for one in read_results(results) if one["error"])
    causes = {3: "not valid JSON", 4: "temperature", 5: "line 1 has the same", 6: "url", 7: "UTF-8"}
    for message, (number, cause) in zip(errors, causes.items(), strict=True):
        assert message.startswith(f"Line {number}: ") and cause in message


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
    with pytest.raises(RequestError, match=r"Line 1 of .* is not a batch result"):
        recover_results(tmp_path / "in")
    assert (tmp_path / "in").read_bytes() == line("a")
