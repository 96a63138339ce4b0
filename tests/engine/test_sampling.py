"""Penalties, stops, seeds and grammars, through the engine."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher
from transformers import AutoTokenizer

from tailrace.server.messages import Request, Sampling
from tests.checkpoints import reference_logprobs, reference_model
from tests.engine.driver import EOS, mixed_requests, run, start

PROMPT = (5, 6, 7, 8, 9)


@pytest.fixture(scope="module")
def engine(llama):
    return start(llama)


@pytest.fixture(scope="module")
def decode(llama):
    return lambda tokens: AutoTokenizer.from_pretrained(llama).decode(tokens, skip_special_tokens=True)


def generate(engine, max_tokens, sampling=None, **fields):
    return run(engine, [Request(0, PROMPT, max_tokens, sampling or Sampling(), **fields)])[0]


def test_penalties_and_bias_choose_the_token_and_leave_logprobs_raw(llama, engine):
    bias = ((20, 9.0), (21, 8.0), (22, -3.0))
    sampling = Sampling(0, presence_penalty=0.7, frequency_penalty=0.9, logit_bias=bias)
    reply = generate(engine, 80, sampling, logprobs=1)
    rows = reference_logprobs(llama, [*PROMPT, *reply.tokens])[len(PROMPT) - 1 :]
    for index, (token, entry, row) in enumerate(zip(reply.tokens, reply.logprobs, rows, strict=False)):
        assert entry.chosen == pytest.approx(row[token].item(), abs=1e-3)
        assert entry.top[0][0] == row.argmax()
        for seen, count in Counter(reply.tokens[:index]).items():
            row[seen] -= 0.7 + 0.9 * count
        for biased, value in bias:
            row[biased] += value
        assert token == row.argmax()
    assert reply.tokens.count(20) > 2


@pytest.mark.parametrize("window", [0, 1, 9, 1000])
def test_penalties_see_only_their_window(llama, engine, window):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": 0.9}
    tokens = generate(
        engine, 40, Sampling(0, **penalties, penalty_window=window, logit_bias=((20, 9.0),))
    ).tokens
    text = [*PROMPT, *tokens]
    with torch.no_grad():
        logits = reference_model(llama)(torch.tensor([text])).logits[0]
    for end, row in enumerate(logits[len(PROMPT) - 1 : -1], len(PROMPT)):
        start = max(end - window, 0)
        for seen in set(text[start:end]):
            row[seen] = row[seen] / 1.3 if row[seen] > 0 else row[seen] * 1.3
        for seen, count in Counter(text[max(start, len(PROMPT)) : end]).items():
            row[seen] -= 0.7 + 0.9 * count
        row[20] += 9
        assert text[end] == row.argmax()


def test_the_repetition_penalty_is_that_of_transformers(llama, engine):
    options = {"repetition_penalty": 1.15, "max_new_tokens": 80, "do_sample": False, "eos_token_id": None}
    expected = reference_model(llama).generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :]
    assert generate(engine, 80, Sampling(0, repetition_penalty=1.15)).tokens == tuple(expected.tolist())
    assert generate(engine, 80, Sampling(0)).tokens != tuple(expected.tolist())


@pytest.mark.parametrize("size", [1, 2, 3])
def test_repeated_ngrams_are_banned_as_in_transformers(llama, engine, size):
    bias = ((5, 30.0), (6, 29.0), (7, 28.0))
    options = {"max_new_tokens": 60, "do_sample": False, "eos_token_id": None}
    options |= {"no_repeat_ngram_size": size, "sequence_bias": [[[token], value] for token, value in bias]}
    expected = reference_model(llama).generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :]
    reply = generate(engine, 60, Sampling(0, logit_bias=bias, no_repeat_ngram_size=size))
    assert (
        reply.tokens == tuple(expected.tolist()) != generate(engine, 60, Sampling(0, logit_bias=bias)).tokens
    )


def test_a_stop_token_ends_the_reply_but_not_before_min_tokens(engine):
    eager_to_stop = Sampling(logit_bias=((EOS, 100.0),))
    assert generate(engine, 20, eager_to_stop, stop_token_ids=(EOS,)).tokens == (EOS,)
    reply = generate(engine, 20, eager_to_stop, stop_token_ids=(EOS,), min_tokens=6)
    assert (reply.tokens.index(EOS), len(reply.tokens), reply.finish) == (6, 7, "stop")
    assert generate(engine, 3, eager_to_stop) == replace(reply, tokens=(EOS,) * 3, finish="length")


def test_noise_differs_by_seed_choice_and_position(engine):
    flat = Sampling(temperature=1000)
    variants = [(flat, 0), (flat, 1), (replace(flat, seed=1), 0), (replace(flat, seed=-(2**63)), 0)]
    replies = [generate(engine, 30, sampling, choice=choice).tokens for sampling, choice in variants]
    assert len(set(replies)) == 4
    assert all(len(set(tokens)) > 20 for tokens in replies)


def test_padding_ids_are_never_sampled(engine):
    assert max(generate(engine, 100, Sampling(temperature=1000, top_k=2**40), token_limit=10).tokens) == 9


def test_a_prompt_of_one_token_and_a_long_one_are_scored(llama):
    engine, long = start(llama, max_num_batched_tokens=400), tuple(range(3, 253)) * 2
    requests = [Request(n, prompt, 0, logprobs=2, score_prompt=True) for n, prompt in enumerate([(5,), long])]
    replies = run(engine, requests)
    assert (replies[0].prompt_logprobs, replies[0].tokens, replies[0].finish) == ((), (), "length")
    found = torch.tensor([entry.chosen for entry in replies[1].prompt_logprobs])
    torch.testing.assert_close(
        found, reference_logprobs(llama, long)[range(499), long[1:]], atol=1e-3, rtol=0
    )


def test_grammars_hold_in_a_mixed_batch(engine, decode):
    properties = {"abc": {"enum": ["x", "y"]}, "n": {"type": "integer", "minimum": 10, "maximum": 130}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["abc", "n"],
        "additionalProperties": False,
    }
    grammars = {
        100: LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_flexible": False}),
        101: LLMatcher.grammar_from_regex("(abc|12){3}-[0-9]+"),
    }
    constrained = [Request(n, PROMPT, 200, stop_token_ids=(EOS,), grammar=g) for n, g in grammars.items()]
    replies = run(engine, mixed_requests(6) + constrained)
    value = json.loads(decode(replies[100].tokens))
    assert value["abc"] in "xy" and 10 <= value["n"] <= 130 and replies[100].finish == "stop"
    assert re.fullmatch("(abc|12){3}-[0-9]+", decode(replies[101].tokens))
    assert replies[101].tokens[-1] == EOS
    assert {index: replies[index] for index in range(6)} == run(engine, mixed_requests(6))


def test_any_stop_token_may_end_a_grammar_but_only_where_it_is_satisfied(engine, decode):
    sampling = Sampling(logit_bias=((1, 100.0),))
    reply = generate(engine, 50, sampling, stop_token_ids=(EOS, 1), grammar="start: /[0-9]{4,}/")
    assert reply.tokens[-1] == 1 and len(decode(reply.tokens)) in (4, 5)


def test_a_finished_grammar_outranks_min_tokens(engine, decode):
    reply = generate(engine, 50, stop_token_ids=(EOS,), min_tokens=20, grammar='start: "yes" | "no"')
    assert decode(reply.tokens) in ("yes", "no") and reply.finish == "stop"


def test_a_broken_grammar_ends_only_its_own_request(engine):
    replies = run(engine, [Request(0, PROMPT, 9, grammar="start: undefined"), Request(1, PROMPT, 9)])
    assert (replies[0].finish, replies[0].tokens) == ("error", ()) and "undefined" in replies[0].error
    assert len(replies[1].tokens) == 9


def test_a_request_is_aborted_while_its_grammar_compiles(engine):
    engine.add(Request(0, PROMPT, 9, grammar='start: "a"'))
    engine.abort([0, 12345])
    assert not engine.busy and engine.step().deltas == []
