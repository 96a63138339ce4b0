"""Grammars are tried side by side, within limits."""

import json
import socket

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tailrace.server.text.sandbox import Sandbox


def lark(source):
    return json.dumps({"grammars": [{"lark_grammar": source}]})


@pytest.fixture(scope="module")
def sandbox():
    names = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    return Sandbox(tokenizer.to_str(), [0])


def test_a_grammar_does_not_wait_for_one_that_came_before(sandbox):
    with sandbox._fork() as unfinished:
        assert sandbox.check(lark('start: "a"')).source == lark('start: "a"')
        unfinished.sendall(lark("start: undefined").encode())
        unfinished.shutdown(socket.SHUT_WR)
        assert b"undefined" in unfinished.recv(1000)


def test_it_reports_the_memory_that_a_grammar_takes(sandbox):
    schema = {"type": "array", "items": {"enum": [f"value_{n:06d}" for n in range(30_000)]}}
    large = sandbox.check(json.dumps({"grammars": [{"json_schema": schema}]}))
    assert sandbox.check(lark('start: "b"')).memory < 1 << 20 and 8 << 20 < large.memory < 64 << 20


def test_it_outlives_a_crash_of_a_fork_and_of_the_helper(sandbox):
    chain = "".join(f'R{n}: R{n + 1} "a"\n' for n in range(15_000))
    with pytest.raises(ValueError, match="too deep"):
        sandbox.check(lark(f'start: R0\n{chain}R15000: "a"'))
    assert sandbox.check(lark('start: "c"'))
    sandbox._helper.kill()
    sandbox._helper.wait()
    assert sandbox.check(lark('start: "d"'))
