"""Random traffic at small pools gives what the fake model gives without a cache, and loses no page."""

import random

import pytest

from tailrace.server.scheduler.pool import Retention
from tests.scheduler.simulation import (
    FULL,
    STATE,
    VOCABULARY,
    WINDOW,
    Simulation,
    plain_forward,
    plain_generate,
)

MODELS = {
    "full": [FULL],
    "window": [WINDOW],
    "mixed": [WINDOW, FULL],
    "hybrid": [STATE, FULL],
    "everything": [FULL, STATE, WINDOW],
}


def random_traffic(groups, seed, disk=False):
    rng = random.Random(seed)
    switch = rng.choice([None, None, 14, 20])
    simulation = Simulation(
        groups,
        pages=rng.choice([9, 14, 22, 60]) * len(groups),
        length=44,
        sequences=(sequences := rng.choice([1, 3, 8])),
        step_tokens=rng.choice([sequences, 9, 32]),
        in_flight=rng.choice([1, 2]),
        prefix_caching=rng.random() < 0.85 or disk,
        rotary_switch=switch,
    )
    scheduler, length = simulation.scheduler, simulation.layout.max_model_len
    if disk:
        simulation.add_disk(rng)
        for pool in scheduler.cache.pools:
            pool.retention = Retention(rng.choice([0, 4, 100]), rng.choice([0, 100]))
    answers, aborted, histories = {}, set(), [[]]

    def draft(sequence):
        ahead = answers[sequence][len(simulation.outputs[sequence]) :][: rng.randrange(6)]
        return [token if rng.random() < 0.8 else rng.randrange(VOCABULARY) for token in ahead]

    drafts = simulation.in_flight == 1 and STATE not in groups
    while len(answers) < 25 or simulation.open or simulation.reads:
        while len(answers) < 25 and rng.random() < 0.4:
            history = rng.choice(histories)[: rng.choice([8, 17, length])]
            prompt = [*history, *rng.choices(range(VOCABULARY), k=rng.randint(not history, 12))][: length - 1]
            sequence = simulation.add(
                prompt,
                rng.randint(0, min(length - len(prompt), 24)),
                score_prompt=rng.random() < 0.2,
                tenant=rng.randrange(3),
                cache_salt=rng.choice([b"", b"", b"salt"]),
            )
            answers[sequence] = plain_generate(groups, sequence.request, switch)
            histories.append(prompt + answers[sequence])
        if simulation.open and rng.random() < 0.03:
            aborted.add(sequence := rng.choice(list(simulation.open)))
            simulation.close(sequence)
        oldest = next(iter(scheduler.running), None)
        must_advance = oldest and oldest.gap and not simulation.reads
        chunks = simulation.step(draft if drafts else None)
        assert not must_advance or chunks[0].sequence is oldest

    for sequence, answer in answers.items():
        request, output = sequence.request, simulation.outputs[sequence]
        assert output == (answer[: len(output)] if sequence in aborted else answer)
        if request.score_prompt and sequence not in aborted:
            expected = plain_forward(groups, request.prompt, request.cache_salt, switch)
            assert simulation.scores[sequence] == expected[:-1]
    simulation.audit()
    assert scheduler.cache.usage == 0
    return scheduler


@pytest.mark.parametrize("model", MODELS)
def test_random_traffic(model):
    schedulers = [random_traffic(MODELS[model], seed) for seed in range(40)]
    assert sum(scheduler.preemptions for scheduler in schedulers) > 20
    assert sum(scheduler.prefix_hits for scheduler in schedulers) > 400


@pytest.mark.parametrize("model", MODELS)
def test_random_traffic_with_a_slow_and_faulty_disk(model):
    schedulers = [random_traffic(MODELS[model], seed, disk=True) for seed in range(25)]
    assert sum(scheduler.disk.store.pages_read for scheduler in schedulers) > 40
