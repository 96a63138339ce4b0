"""Drafts never change a reply, and the controller uses them only where they pay."""

import random
from dataclasses import replace

import pytest

from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.speculation.controller import Plan, Speculation
from tailrace.server.engine.speculation.lookup import FIRST_ODDS, Lookup
from tailrace.server.messages import Request, Sampling
from tailrace.server.scheduler.costs import StepCosts
from tests.engine.driver import EOS, mixed_requests, run, start


def always_drafting(folder, source, **options):
    """Takes the controller's timings out of the test."""
    engine = start(folder, speculation="auto" if source == "model" else "ngram", **options)
    controller = engine.drafter.controller
    if engine.drafter.building:
        engine.drafter.building.result()

    def plan(streams, work, has_model):
        depth = min(controller.max_depth, controller.max_rows // len(streams) - 1)
        for stream in streams:
            stream.lookup = stream.lookup or Lookup(stream.request, list(FIRST_ODDS))
        drafts = {stream: stream.lookup.propose(stream.tokens, depth, 0)[0] for stream in streams}
        return Plan(2.0, source, depth, drafts if source == "lookup" else {})

    controller.plan = plan
    return engine


def with_predictions(requests, replies):
    """Each prediction is the true reply with a few mistakes."""
    rng = random.Random(0)
    return [
        replace(request, prediction=tuple(t if rng.random() < 0.9 else 3 for t in replies[request.id].tokens))
        for request in requests
    ]


@pytest.mark.parametrize("source", ["lookup", "model"])
@pytest.mark.parametrize(
    ("family", "pipelined"), [("llama", False), ("llama", True), ("gemma3", False), ("phi3", True)]
)
def test_replies_are_bit_identical_and_so_is_what_they_cache(checkpoints, family, pipelined, source):
    folder, requests = checkpoints(family), mixed_requests(12)
    plain = start(folder)
    expected = run(plain, requests)
    engine = always_drafting(folder, source, pipelined=pipelined, pages=12, max_model_len=192)
    replies = run(engine, with_predictions(requests, expected))
    assert replies == expected
    assert 100 < replies.stats.accepted < replies.stats.drafted

    for request in requests[-3:]:
        run(engine, [request])
        turn = [Request(0, (*request.prompt, *expected[request.id].tokens, 5), 5, logprobs=2)]
        assert run(engine, turn) == run(plain, turn)


@pytest.mark.parametrize("source", ["lookup", "model"])
def test_with_grammars(llama, source):
    grammars = [
        "start: /(abc|[0-9]{2}){5,20};/",
        "start: /[0-9]{3,}/",
        'start: %json {"type": "array", "items": {"enum": ["abc", 12, null]}, "minItems": 3}',
        'start: text "!"\ntext[stop="7"]: /[0-9]*/',  # cannot roll back
    ]
    requests = [
        Request(n, (5, 6), 50, Sampling(seed=n), stop_token_ids=(EOS,), logprobs=1, grammar=grammars[n % 4])
        for n in range(16)
    ]
    expected = run(start(llama), requests)
    replies = run(always_drafting(llama, source), with_predictions(requests, expected))
    assert replies == expected
    assert all(reply.finish != "error" for reply in replies.values())
    assert replies.stats.accepted > 50


@pytest.mark.parametrize(("backend", "source"), [("reference", "model"), ("triton", "lookup")])
def test_verification_on_the_other_back_ends(llama, backend, source):
    requests = [Request(n, (5, 6, 7 + n), 10, Sampling(seed=n)) for n in range(2)]
    expected = run(start(llama), requests)
    engine = always_drafting(llama, source, backend=backend, max_model_len=64, dtype="float32")
    replies = run(engine, with_predictions(requests, expected))
    assert replies == expected and replies.stats.accepted > 4


def test_recurrent_models_take_no_drafts(checkpoints):
    engine = start(checkpoints("qwen3_5"), speculation="auto")
    requests = [Request(0, (5, 6), 40, Sampling(logit_bias=((9, 100.0),)), prediction=(9,) * 40)]
    assert run(engine, requests).stats.drafted == 0 and engine.drafter.executor is None


def test_lookup_follows_the_prediction_and_finds_it_again_after_an_edit():
    lookup = Lookup(Request(0, (1,), 99, prediction=tuple(range(10, 30))), list(FIRST_ODDS))
    assert lookup.propose([1, 10], 3, 0)[0] == [11, 12, 13]
    assert lookup.propose([1, 10, 99], 3, 0)[0] == []
    assert lookup.propose([1, 10, 99, 25, 26, 27], 7, 0)[0] == [28, 29]


def test_lookup_continues_a_loop_past_the_end_of_the_context():
    lookup = Lookup(Request(0, (1, 2), 99), list(FIRST_ODDS))
    assert lookup.propose([1, 2, 1, 2, 1], 5, 0)[0] == [2, 1, 2, 1, 2]


def simulate(streams, acceptance, model_cost, row_seconds=0.0014):
    """The controller's speed-up on a made-up machine, where drafts may cost more than it thinks."""
    rng, costs = random.Random(0), StepCosts(4096, 0.014, 0.0014)
    controller, truth = Speculation(costs, 7, 256), StepCosts(4096, 0.014, row_seconds)
    states = [RequestState(Request(n, (1,), 9), 10) for n in range(streams)]
    plain, tokens, seconds = costs.seconds(streams), 0, 0
    while tokens < 4000:
        if plan := controller.plan(states, streams, has_model=True):
            rejections = [[rng.random() > acceptance for _ in range(plan.depth)] for _ in range(streams)]
            outcomes = [(plan.depth, [*rejected, True].index(True)) for rejected in rejections]
            spent = plan.depth * model_cost * plain + truth.seconds(streams * (1 + plan.depth))
            controller.observe_model(streams, model_cost * plain)
            controller.observe(plan.source, streams, spent, outcomes)
        else:
            outcomes, spent = [(0, 0)], plain
            controller.observe_plain(streams, plain)
        tokens += 1 + sum(accepted for _, accepted in outcomes) / len(outcomes)
        seconds += spent
    return tokens * plain / seconds


def test_the_controller_gains_where_drafts_pay_and_tries_nothing_in_a_crowd():
    assert simulate(1, acceptance=0.95, model_cost=0.5) > 1.35
    assert simulate(32, acceptance=0.95, model_cost=0.5) == pytest.approx(1)


@pytest.mark.parametrize(
    "machine",
    [(0.0, 0.5), (0.5, 0.5), (0.95, 1.5), (0.95, 0.5, 0.014)],
    ids=["wrong", "poor", "slow", "rows"],
)
def test_the_controller_costs_under_three_percent_where_they_do_not(machine):
    assert simulate(1, *machine) > 0.97
