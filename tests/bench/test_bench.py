import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tailrace.server.bench.figures import Trace, summarize
from tailrace.server.bench.prose import prose
from tailrace.server.bench.remote import RemoteTarget
from tailrace.server.bench.workloads import WORKLOADS, BenchError, Corpus, DrawnWorkload, Workload
from tests.cli.commands import run_tailrace, tiny_chat_model
from tests.servers import running_server

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SIZES = ["--clients=2", "--requests=3", "--output-tokens=5", "--json"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("model"))


def test_there_is_enough_prose_and_it_does_not_repeat():
    paragraphs = prose().split("\n\n")
    assert sum(len(paragraph.split()) for paragraph in paragraphs) > 60_000
    assert len(set(paragraphs)) == len(paragraphs)


def test_prompts_are_fresh_even_past_the_end_of_the_text():
    corpus = Corpus(list(range(64)), start=60)
    prompts = corpus.draw(Workload(1, 20, 16, 1)).prompts
    assert prompts[0] == [60, 61, 62, 63, *range(12)]
    shared = corpus.draw(Workload(1, 2, 4, 1, shared_tokens=8)).prompts
    assert shared[0][:8] == shared[1][:8] and shared[0][8] != shared[1][8]
    assert len({prompt[0] for prompt in prompts + shared}) == 21
    with pytest.raises(BenchError, match="64 tokens"):
        corpus.draw(Workload(1, 1, 65, 1))


def test_workloads_are_cut_to_the_context():
    assert WORKLOADS["crowd"].within(1024) == WORKLOADS["crowd"]
    assert WORKLOADS["long"].within(1024) == Workload(4, 4, 960, 64)
    assert WORKLOADS["shared"].within(1024) == Workload(16, 32, 64, 64, shared_tokens=896)


def test_figures_count_tokens_not_events():
    figures = summarize([Trace(0, [1, 2, 5], tokens=9), Trace(1, [4, 4.5], tokens=6)])
    assert figures.tokens_per_second == 3
    assert figures.first_token_ms["p50"] == 2000
    assert figures.per_token_ms["p50"] == pytest.approx(300)
    assert figures.longest_stall_ms == 3000


@pytest.mark.parametrize(
    ("status", "event", "complaint"),
    [
        (429, {"error": {"message": "busy"}}, "answered 429"),
        (200, {"error": {"message": "gone"}}, "stream failed"),
        (200, {"usage": {"completion_tokens": 2}}, "reported 2 output tokens, not 3"),
        (200, {"choices": [{"text": '"completion_tokens": 3, "error": {'}]}, "reported 0 output tokens"),
    ],
)
def test_a_failed_request_is_an_error_not_a_figure(status, event, complaint):
    class Faulty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, json.dumps({"data": [{"id": "faulty"}]}))

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(status, f"data: {json.dumps(event)}\n\n")

        def answer(self, status, text):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(text.encode())

    with HTTPServer(("127.0.0.1", 0), Faulty) as server:
        threading.Thread(target=lambda: [server.handle_request() for _ in range(2)], daemon=True).start()
        target = RemoteTarget(f"http://127.0.0.1:{server.server_port}/v1/")
        with pytest.raises(BenchError, match=complaint):
            target.run(DrawnWorkload([[1]], clients=1, output_tokens=3), lambda tokens: None)


def test_bench_runs_every_workload_against_a_server(model):
    with running_server(model, "--api-key=secret") as server:
        run = run_tailrace("bench", model, "--url", server.url, "--api-key=secret", *SIZES)
    report = json.loads(run.stdout)
    assert {name: figures["output_tokens"] for name, figures in report.items()} == dict.fromkeys(
        WORKLOADS, 15
    )
    assert report["long"]["workload"]["prompt_tokens"] == 507 and "long are cut" in run.stderr


def test_bench_runs_an_engine_in_process(model, tmp_path):
    (tmp_path / "text").write_text(prose(3000), encoding="utf-8")
    run = run_tailrace("bench", model, "--workload=crowd", "--text", tmp_path / "text", *SIZES)
    assert json.loads(run.stdout)["crowd"]["output_tokens"] == 15


def test_a_short_soak():
    command = [sys.executable, "-m", "benchmarks.soak", "--requests=400", "--clients=64"]
    run = subprocess.run(command, cwd=BENCHMARKS.parent, capture_output=True, text=True)
    assert "Passed" in run.stdout, run.stdout + run.stderr
