"""Tries each new grammar in a process of its own, before the engine sees it.

llguidance follows chains of rules until the stack overflows, and some short patterns take it minutes and
gigabytes. So a helper that holds the tokenizer forks for each grammar, with little stack, time and memory.
"""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from functools import lru_cache
from typing import NamedTuple, NoReturn, TextIO

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from tailrace.server.text import limits

STACK_BYTES = 1 << 20  # far less than the engine's
TOO_HARD = (
    "it is too deep, or does not compile within the limit of "
    f"{limits.GRAMMAR_SECONDS} s and {limits.GRAMMAR_MEMORY >> 20} MiB"
)


class CheckedGrammar(NamedTuple):
    source: str  # as the engine takes it, with any GBNF turned into Lark
    memory: int  # the bytes that compiling it takes


class Sandbox:
    """Threads may share it, and none waits for another's grammar. The helper starts with the first one."""

    def __init__(self, tokenizer_json: str, eos: list[int]):
        self._setup = f"{json.dumps(eos)}\n{tokenizer_json}".encode()
        self._helper: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket  # the helper ends when it closes
        self._lock = threading.Lock()
        self.check = lru_cache(maxsize=128)(self._check)

    def _check(self, grammar: str) -> CheckedGrammar:
        """Raises ValueError."""
        if len(grammar) > limits.GRAMMAR_BYTES:
            raise ValueError(f"it is larger than the limit of {limits.GRAMMAR_BYTES} bytes")
        with self._fork() as fork, fork.makefile() as answers:
            fork.sendall(grammar.encode())
            fork.shutdown(socket.SHUT_WR)
            answer = answers.read()
        if not answer.endswith("\n"):
            raise ValueError(TOO_HARD)
        problem, source, memory = json.loads(answer)
        if problem:
            raise ValueError(problem)
        return CheckedGrammar(source, memory)

    def _fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._helper is None or self._helper.poll() is not None:
                self._start_helper()
            socket.send_fds(self._channel, [b"."], [theirs.fileno()])
        return ours

    def _start_helper(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a panic would quote the grammar
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        assert self._helper.stdin
        with self._helper.stdin as setup:
            setup.write(self._setup)


def judge(tokenizer: LLTokenizer, stream: TextIO) -> None:
    grammar = json.load(stream)
    source, memory = "", 0
    try:
        for part in grammar["grammars"]:
            if "lark_grammar" in part:
                part["lark_grammar"] = any_to_lark(part["lark_grammar"])
        source = json.dumps(grammar)
        before = heap_bytes()
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        problem, memory = matcher.get_error(), max(heap_bytes() - before, 0)
    except Exception as error:  # the GBNF reader raises plain Exceptions
        problem = str(error) or TOO_HARD
    print(json.dumps([problem, source, memory]), file=stream, flush=True)


def heap_bytes() -> int:
    """Leaves out the library's code, which a fork maps in anew."""
    usage = psutil.Process().memory_info()
    return usage.rss - usage.shared


def confine(tokenizer: LLTokenizer, connection: socket.socket) -> NoReturn:
    """Runs in the fork. To exceed a limit is to end without an answer."""
    try:
        resource.setrlimit(resource.RLIMIT_CPU, (limits.GRAMMAR_SECONDS, limits.GRAMMAR_SECONDS))
        memory = psutil.Process().memory_info().vms + limits.GRAMMAR_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        thread = threading.Thread(target=judge, args=(tokenizer, connection.makefile("rw")))
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def main() -> None:
    eos = json.loads(sys.stdin.buffer.readline())
    tokenizer = LLTokenizer(sys.stdin.buffer.read().decode(), eos_token=eos or None)
    threading.stack_size(STACK_BYTES)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    channel = socket.socket(fileno=int(sys.argv[1]))
    while descriptors := socket.recv_fds(channel, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if not os.fork():
                confine(tokenizer, connection)


if __name__ == "__main__":
    main()
