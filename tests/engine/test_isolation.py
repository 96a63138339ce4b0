"""Grammars, penalties and reasoning budgets cost other requests nothing, and never change a reply."""

import random
import threading
import tracemalloc
from concurrent.futures import wait
from dataclasses import replace

import pytest

from tailrace.server.engine.sampling import grammar
from tailrace.server.messages import ReasoningBudget, Request, Sampling
from tests.engine.driver import EOS, Replies, mixed_requests, run, run_alone, start
from tests.engine.test_speculation import always_drafting, with_predictions

PROMPT = (5, 6, 7)
AMBIGUOUS = 'start: "x" e\ne: e e | e e e | /[a-z ]/'
GRAMMARS = [AMBIGUOUS, "start: /(abc|[0-9]{2}){5,9};/", "start: /[0-9]{3,}/"]


def constrained(number, source, max_tokens=20, **fields):
    sampling = Sampling(seed=number, repetition_penalty=1.2)
    return Request(number, PROMPT, max_tokens, sampling, stop_token_ids=(EOS,), grammar=source, **fields)


def drain(engine, replies):
    while engine.busy:
        replies.take(engine.step())
    return replies


@pytest.fixture(scope="module")
def engine(llama):
    return start(llama)


@pytest.fixture(scope="module")
def pipelined(llama):
    return start(llama, pipelined=True)


@pytest.fixture
def patient(monkeypatch):
    """No mask is late, however crowded the machine."""
    monkeypatch.setattr(grammar, "WAIT_SECONDS", 60)


@pytest.fixture
def compiled(monkeypatch):
    sources, original = [], grammar.LLMatcher

    def counting(tokenizer, source, **options):
        sources.append(source)
        return original(tokenizer, source, **options)

    monkeypatch.setattr(grammar, "LLMatcher", counting)
    return sources


def test_a_grammar_is_compiled_once_and_queued_sequences_hold_no_matcher(engine, compiled):
    for number in range(100):
        engine.add(constrained(number, GRAMMARS[1], 4))
    grammars, matchers = engine.grammars.quotas[0].grammars, []
    while engine.busy:
        engine.step()
        matchers += [len(shared.matchers) for shared in grammars.values()]
    assert compiled == [GRAMMARS[1]] and not grammars
    assert 0 < max(matchers) <= 2 * engine.scheduler.layout.max_sequences


def test_without_a_tokenizer_only_grammars_fail(llama, tmp_path):
    engine = start(llama, tokenizer=str(tmp_path))
    replies = run(engine, [constrained(0, AMBIGUOUS), Request(1, PROMPT, 9)])
    assert "tokenizer" in replies[0].error and len(replies[1].tokens) == 9


def test_a_tenant_compiles_only_as_much_as_its_memory_holds(engine):
    large = grammar.TENANT_BYTES // 3
    for number in range(12):
        engine.add(constrained(number, f"start: /[0-9]{{{50 + number}}}/", 30, grammar_memory=large))
    engine.add(constrained(99, 'start: "a"', tenant=1, grammar_memory=2 * grammar.TENANT_BYTES))
    replies, held = Replies(), []
    while engine.busy:
        replies.take(engine.step())
        held.append(len(engine.grammars.quotas[0].grammars))
    assert max(held) == 2 and list(replies).index(99) < 4
    assert [replies[number].finish for number in (*range(12), 99)] == ["length"] * 12 + ["stop"]


@pytest.mark.parametrize("rest", ['"!"', "", '("," WORD)*'])
def test_choices_that_fill_their_shared_lexer_reply_as_they_do_alone(engine, compiled, monkeypatch, rest):
    source = f"start: WORD {rest}\nWORD: /[a-h]{{0,40}}a[a-h]{{12}}/"
    requests = [constrained(number, source, 60) for number in range(16)]
    monkeypatch.setattr(grammar, "FIRST_STATES", grammar.MOST_STATES)
    expected = run_alone(engine, requests)
    compiled.clear()
    monkeypatch.setattr(grammar, "FIRST_STATES", 16)
    monkeypatch.setattr(grammar, "TENANT_BYTES", 0)
    assert run(engine, requests) == expected
    assert len(compiled) > 1 and all(reply.finish != "error" for reply in expected.values())


@pytest.mark.parametrize("stage", ["compiling", "masking"])
@pytest.mark.parametrize("kind", ["engine", "pipelined"])
def test_a_sequence_waits_alone_for_its_grammar(request, kind, stage, monkeypatch):
    engine = request.getfixturevalue(kind)
    slow = [constrained(number, AMBIGUOUS, 8) for number in range(12)]
    others = [Request(20, PROMPT, 20, tenant=1), constrained(21, AMBIGUOUS, 8, tenant=1)]
    if stage == "masking":
        others.append(constrained(22, GRAMMARS[1]))
    expected = run_alone(engine, slow + others)
    released, read = threading.Event(), grammar.Grammar.read

    def held_up(self, state, tokens, *rest, **named):
        if self is engine.grammars.quotas[0].grammars.get(AMBIGUOUS) and (tokens or stage == "compiling"):
            released.wait()
        return read(self, state, tokens, *rest, **named)

    monkeypatch.setattr(grammar.Grammar, "read", held_up)
    replies = Replies()
    try:
        for each in slow + others:
            engine.add(each)
        while not all(replies[other.id].finish for other in others):
            replies.take(engine.step())
        assert not any(replies[each.id].finish for each in slow)
    finally:
        released.set()
    assert drain(engine, replies) == expected


@pytest.mark.parametrize("mode", ["pipelined", "recurrent", "lookup", "model"])
def test_late_masks_change_no_token(llama, checkpoints, mode, monkeypatch):
    folder = checkpoints("qwen3_5") if mode == "recurrent" else llama
    options = {"tokenizer": str(llama), "pipelined": True, "pages": 14, "max_model_len": 128}
    engine = (
        always_drafting(folder, mode, **options) if mode in ("lookup", "model") else start(folder, **options)
    )
    requests = [constrained(20 + number, GRAMMARS[number % 3], 40, logprobs=1) for number in range(9)]
    requests += mixed_requests(4)
    expected = run_alone(start(folder, tokenizer=str(llama)), requests)

    rng, submit, retract, retracted = random.Random(0), grammar.Grammar.submit, engine.scheduler.retract, []

    def sometimes_late(self, job):
        delay = 0.02 * (rng.random() < 0.05)
        return submit(self, lambda: threading.Event().wait(delay) or job())

    monkeypatch.setattr(grammar.Grammar, "submit", sometimes_late)
    monkeypatch.setattr(engine.scheduler, "retract", lambda chunk: retracted.append(retract(chunk)))
    assert run(engine, with_predictions(requests, expected)) == expected
    assert retracted


def test_penalties_and_grammars_keep_two_steps_in_flight(engine, pipelined, patient):
    requests = [
        Request(0, PROMPT, 30),
        Request(1, PROMPT, 30, Sampling(repetition_penalty=1.3, frequency_penalty=0.5)),
        constrained(2, "start: /[0-9]{99}/", 30),
    ]
    pipelined.grammars.tokenizer.result()
    for request in requests:
        pipelined.add(request)
    replies = Replies()
    replies.take(pipelined.step())
    wait(pipelined.grammars.jobs)
    replies.take(pipelined.step())
    for _ in range(25):
        replies.take(pipelined.step())
        assert [len(step.chunks) for step in pipelined.steps] == [3]
    assert drain(pipelined, replies) == run_alone(engine, requests)


def test_queued_choices_share_their_prompt(engine):
    request = Request(0, (5,) * 400, 1, Sampling(repetition_penalty=2), stop_token_ids=tuple(range(200)))
    requests = [replace(request, id=number) for number in range(1000)]
    engine.grammars.tokenizer.result()
    tracemalloc.start()
    for request in requests:
        engine.add(request)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    engine.abort(range(1000))
    assert held / len(requests) < 2000


START, END = (20, 21), (30, 31, 32)


def thinking(budget, number=0, likes=(), **fields):
    """Never ends its thought by itself, unless it likes those tokens."""
    bias = dict.fromkeys(END, -100.0) | dict.fromkeys(likes, 100.0)
    sampling = Sampling(temperature=3, logit_bias=tuple(bias.items()), seed=number)
    return Request(number, PROMPT, 60, sampling, reasoning_budget=budget, **fields)


def find(tokens, marker, first=0):
    return next(place for place in range(first, len(tokens)) if tokens[place : place + len(marker)] == marker)


@pytest.mark.parametrize("budget", [0, 1, 9])
def test_a_thought_that_the_prompt_opened_is_closed_once(engine, budget):
    free = run(engine, [thinking(None)])[0].tokens
    tokens = run(engine, [thinking(ReasoningBudget(budget, (), END))])[0].tokens
    assert tokens[: budget + 3] == free[:budget] + END
    assert not set(tokens[budget + 3 :]) & set(END)


def test_the_budget_counts_from_the_start_of_the_thought(engine):
    budget = ReasoningBudget(5, START, END)
    tokens = run(engine, [thinking(budget, likes=START)])[0].tokens
    assert find(tokens, END) == find(tokens, START) + len(START) + 5
    assert run(engine, [thinking(budget, likes=[40])])[0].tokens == (40,) * 60


def test_an_end_that_the_model_has_written_or_begun_is_not_written_again(engine):
    free = run(engine, [thinking(None)])[0].tokens
    assert run(engine, [thinking(ReasoningBudget(5, (), free[3:5]))])[0].tokens == free
    assert run(engine, [thinking(ReasoningBudget(2, (), END), likes=[30])])[0].tokens[:5] == (30, *END, 30)


@pytest.mark.parametrize("source", ["lookup", "model"])
def test_budgets_hold_with_grammars_and_drafts_under_load(llama, engine, source):
    digits, ending = "/[0-9]/", "<[30]> <[31]> <[32]>"
    requests = [thinking(ReasoningBudget(n, START[: n % 3], END), 20 + n, likes=START) for n in range(6)]
    requests += [
        thinking(ReasoningBudget(7, (), END), 30, grammar=f'start: {digits}* {ending} "ok"'),
        thinking(ReasoningBudget(2, (), END), 31, grammar=f'start: "xyzxy" {digits}* {ending} "ok"'),
        *mixed_requests(6),
    ]
    expected = run_alone(engine, requests)
    assert [(find(expected[n].tokens, END), expected[n].finish) for n in (30, 31)] == [
        (7, "stop"),
        (5, "stop"),
    ]
    loaded = always_drafting(llama, source, pipelined=True, pages=14, max_model_len=128)
    replies = run(loaded, with_predictions(requests, expected))
    assert replies == expected and replies.stats.accepted > 50
