"""Tries each new grammar in a process of its own, before the engine sees it.

llguidance follows chains of rules until the stack overflows, and some short patterns take it minutes and
gigabytes. So a helper that holds the tokenizer forks for each grammar, with little stack, time and memory.
"""

import json
import os
import resource
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import lru_cache

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from tailrace.server.text import limits

STACK_BYTES = 1 << 20  # far less than the engine's
TOO_HARD = (
    "it is too deep, or does not compile within the limit of "
    f"{limits.GRAMMAR_SECONDS} s and {limits.GRAMMAR_MEMORY >> 20} MiB"
)


class Trials:
    """The helper starts with the first grammar, and ends when its standard input closes."""

    def __init__(self, tokenizer_json: Callable[[], str], eos: list[int]):
        self._tokenizer_json, self._eos = tokenizer_json, eos
        self._helper: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self.passed = lru_cache(maxsize=128)(self._try)

    def _try(self, grammar: str) -> str:
        """The grammar as the engine takes it, with any GBNF turned into Lark. Raises ValueError."""
        if len(grammar) > limits.GRAMMAR_BYTES:
            raise ValueError(f"it is larger than the limit of {limits.GRAMMAR_BYTES} bytes")
        with self._lock:
            lines = [grammar]
            if self._helper is None or self._helper.poll() is not None:
                self._helper = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,  # a panic would quote the grammar
                    text=True,
                    start_new_session=True,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                )
                lines.insert(0, json.dumps([self._tokenizer_json(), self._eos]))
            assert self._helper.stdout
            print(*lines, sep="\n", file=self._helper.stdin, flush=True)
            problem, converted = json.loads(self._helper.stdout.readline())
        if problem:
            raise ValueError(problem)
        return converted


def judge(tokenizer: LLTokenizer, source: str) -> None:
    """Runs in the fork, which ends with status 0 only if it has answered."""
    grammar = json.loads(source)
    try:
        for part in grammar["grammars"]:
            if "lark_grammar" in part:
                part["lark_grammar"] = any_to_lark(part["lark_grammar"])
        source = json.dumps(grammar)
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        problem = matcher.get_error()
    except Exception as error:  # the GBNF reader raises plain Exceptions
        problem = str(error) or TOO_HARD
    print(json.dumps([problem, source]), flush=True)
    os._exit(0)


def main() -> None:
    tokenizer_json, eos = json.loads(sys.stdin.readline())
    tokenizer = LLTokenizer(tokenizer_json, eos_token=eos or None)
    threading.stack_size(STACK_BYTES)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for source in sys.stdin:
        if fork := os.fork():
            if os.waitpid(fork, 0)[1]:
                print(json.dumps([TOO_HARD, ""]), flush=True)
            continue
        resource.setrlimit(resource.RLIMIT_CPU, (limits.GRAMMAR_SECONDS, limits.GRAMMAR_SECONDS))
        memory = psutil.Process().memory_info().vms + limits.GRAMMAR_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        thread = threading.Thread(target=judge, args=(tokenizer, source))
        thread.start()
        thread.join()
        os._exit(1)


if __name__ == "__main__":
    main()
