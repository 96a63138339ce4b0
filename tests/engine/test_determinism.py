"""However a request is scheduled on the CPU kernels, its tokens and logprobs are the same to the bit."""

import random
from functools import cache

import pytest
import torch

from tailrace.server.engine.startup.warm_up import warm_up_every_size
from tailrace.server.messages import Request
from tests.checkpoints import reference_logprobs
from tests.engine.driver import Replies, mixed_requests, run, run_alone, start

# Full attention, windows beside it, LongRoPE, experts and recurrent state.
every_cache = pytest.mark.parametrize("family", ["llama", "gemma3", "phi3", "gpt_oss", "qwen3_5"])


def crowd(penalties=True):
    """Replies take several pages, so a small pool runs out."""
    return mixed_requests(12, penalties=penalties, max_tokens=150)


@cache
def alone(folder, penalties=True):
    return run_alone(start(folder, enable_prefix_caching=False), crowd(penalties=penalties))


@every_cache
def test_logprobs_are_those_of_transformers(checkpoints, family):
    request = Request(0, tuple(range(3, 73)), 30, logprobs=0, score_prompt=True)
    reply = run(start(checkpoints(family)), [request])[0]
    tokens = [*request.prompt, *reply.tokens]
    expected = reference_logprobs(checkpoints(family), tokens)[range(len(tokens) - 1), tokens[1:]]
    found = [entry.chosen for entry in reply.prompt_logprobs + reply.logprobs]
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)


@every_cache
def test_in_a_crowd_and_then_cached(checkpoints, family):
    engine, expected = start(checkpoints(family)), alone(checkpoints(family))
    assert run(engine, crowd()) == expected
    cached = run(engine, crowd())
    assert cached == expected
    assert max(reply.cached_tokens for reply in cached.values()) == 64


@every_cache
def test_chunked_and_preempted(checkpoints, family):
    engine = start(checkpoints(family), pages=9, max_num_batched_tokens=13, max_model_len=230)
    replies = run(engine, crowd())
    assert replies == alone(checkpoints(family))
    assert replies.stats.preemptions > 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_after_the_warm_up_that_a_gpu_gets(checkpoints, family):
    engine = start(checkpoints(family), pipelined=True)
    warm_up_every_size(engine.runner.executor)
    assert run(engine, crowd()) == alone(checkpoints(family))


def test_without_recordings(llama):
    assert run(start(llama, enforce_eager=True), crowd()) == alone(llama)


@every_cache
@pytest.mark.parametrize("penalties", [False, True])
def test_padded_with_two_steps_in_flight_through_aborts_stops_and_preemption(checkpoints, family, penalties):
    folder, rng = checkpoints(family), random.Random(1)
    engine = start(folder, pipelined=True, pages=9, max_num_batched_tokens=28, max_model_len=230)
    waiting, replies, aborted, overlapped = crowd(penalties=penalties), Replies(), [], 0
    while waiting or engine.busy:
        if waiting and rng.random() < 0.5:
            engine.add(waiting.pop())
        if len(aborted) < 2 and engine.steps and rng.random() < 0.03:
            aborted.append(engine.steps[0].chunks[0].sequence.request.id)
            engine.abort(aborted)
        replies.take(engine.step())
        overlapped += len(engine.steps)
    for index, expected in alone(folder, penalties).items():
        if index in aborted:
            assert replies[index].tokens == expected.tokens[: len(replies[index].tokens)]
        else:
            assert replies[index] == expected
    assert overlapped > 20 and aborted
    assert replies.stats.preemptions > 0 == replies.stats.cache_usage
    assert any(reply.finish == "stop" for reply in replies.values())


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_the_other_back_ends_sample_the_same_tokens(llama, backend):
    requests = mixed_requests(3, longest=34, max_tokens=4)
    engine = start(llama, pipelined=True, backend=backend, max_num_seqs=4, max_model_len=64, dtype="float32")
    replies, expected = run(engine, requests), run(start(llama), requests)
    assert [replies[index].tokens for index in range(3)] == [expected[index].tokens for index in range(3)]
