"""The engine's own process, its ranks, and how they end."""

import os
import select
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from tailrace.server.engine.processes.handle import EngineHandle
from tailrace.server.messages import Abort, EngineConfig, EngineError, Request
from tests.engine.driver import Replies, mixed_requests, run, start


def converse(handle, requests):
    replies = Replies()
    handle.send(requests)
    while not all(replies[request.id].finish for request in requests):
        replies.take(handle.receive())
    return replies


def assert_all_end(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(200):
        if not (processes := list(filter(alive, processes))):
            return
        psutil.wait_procs(processes, timeout=0.1)
    raise AssertionError(f"{processes} are still running.")


def test_it_serves_aborts_outlasts_polite_signals_and_reports_its_death(llama):
    with closing(EngineHandle(EngineConfig(str(llama), backend="cpu"))) as handle:
        progress = []
        assert handle.wait_ready(progress.append).max_model_len == 512
        assert progress[-1].fraction == 1 and len({entry.stage for entry in progress}) == 2
        os.kill(handle.pid, signal.SIGINT)
        os.kill(handle.pid, signal.SIGTERM)
        assert converse(handle, mixed_requests(6)) == run(start(llama), mixed_requests(6))
        assert select.select([handle], [], [], 0.1)[0] == []

        # Far more than a socket holds, to an engine that reads nothing.
        os.kill(handle.pid, signal.SIGSTOP)
        handle.send([Request(n, tuple(range(n % 50, 200)), 300) for n in range(3000)])
        handle.send(Abort(tuple(range(3000))))
        os.kill(handle.pid, signal.SIGCONT)
        while (stats := handle.receive().stats).running or stats.waiting:
            pass
        assert stats.cache_usage == 0

        os.kill(handle.pid, signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(EngineError, match="killed by signal 9"):
                converse(handle, [Request(0, (1,), 9)])


def test_a_failed_start_is_one_sentence(llama):
    with closing(EngineHandle(EngineConfig(str(llama), max_model_len=513))) as handle:
        with pytest.raises(EngineError, match=r"^--max-model-len is 513, but the model has 512 positions\.$"):
            handle.wait_ready()
        assert_all_end([psutil.Process(handle.pid)])


def test_the_ranks_end_with_a_script_that_is_killed_while_they_load(llama, tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import sys\n"
        "from tailrace.server.engine.processes.handle import EngineHandle\n"
        "from tailrace.server.messages import EngineConfig\n"
        "handle = EngineHandle(EngineConfig(sys.argv[1], tensor_parallel_size=2))\n"
        "print('torch' in sys.modules, flush=True)\n"
        "handle.wait_ready()\n"
        "input()\n"
    )
    with subprocess.Popen(
        [sys.executable, script, llama], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"False\n"
        while len(ranks := psutil.Process(parent.pid).children(recursive=True)) < 2:
            assert select.select([parent.stdout], [], [], 0.01)[0] == []
        parent.kill()
    assert_all_end(ranks)


@pytest.mark.parametrize(("family", "killed"), [("llama", 0), ("mixtral", 1)])
def test_two_ranks_match_one_and_end_together(checkpoints, family, killed):
    folder, requests = checkpoints(family), mixed_requests(6, max_tokens=12)
    with closing(EngineHandle(EngineConfig(str(folder), backend="cpu", tensor_parallel_size=2))) as handle:
        expected = run(start(folder), requests)
        assert "x2" in handle.wait_ready().description
        for index, reply in converse(handle, requests).items():
            assert reply.tokens == expected[index].tokens
            found, wanted = (r.prompt_logprobs + r.logprobs for r in (reply, expected[index]))
            assert [entry.chosen for entry in found] == pytest.approx([e.chosen for e in wanted], abs=1e-4)

        ranks = [psutil.Process(handle.pid), *psutil.Process(handle.pid).children()]
        assert len(ranks) == 2
        for rank in ranks:
            assert all(socket.laddr.ip in ("127.0.0.1", "::1") for socket in rank.net_connections())
        ranks[killed].kill()
        with pytest.raises(EngineError, match="killed by signal 9"):
            handle.receive()
        assert_all_end(ranks)
