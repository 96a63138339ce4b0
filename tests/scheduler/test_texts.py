"""Every text is scheduled once and in order, within the step's limits, and nobody waits for a bulk job."""

import random

import numpy as np
import pytest

from tailrace.server.messages import PoolRequest
from tailrace.server.scheduler.texts import TextScheduler


def request(lengths, tenant=0):
    return PoolRequest(0, np.zeros(sum(lengths), np.int32), np.array(lengths, np.int32), tenant=tenant)


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_random_traffic(seed, splits):
    rng, scheduler, done = random.Random(seed), TextScheduler(16, 5, splits), {}
    partial = None  # whose text is in the cache
    for step in range(2000):
        if step < 100 and rng.random() < 0.5:
            lengths = rng.choices([1, 2, 7, 16, 17, 32, 40], k=rng.randint(1, 6))
            done[scheduler.add(request(lengths, rng.randrange(3)))] = 0, 0
        if done and step < 100 and rng.random() < 0.1:
            scheduler.remove(gone := rng.choice(list(done)))
            del done[gone]
            partial = None if partial is gone else partial
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(done)
        rows = sum(chunk.tokens.stop - chunk.tokens.start for chunk in chunks)
        count = sum(chunk.end - chunk.start for chunk in chunks)
        assert count <= 5 and (rows <= 16 or (not splits and count == 1))
        for texts, start, end, tokens in chunks:
            assert done.pop(texts) == (start, tokens.start) and tokens.stop > tokens.start
            if max(texts.request.lengths[start : max(end, start + 1)]) > 16:
                assert len(chunks) == 1 and end - start <= 1 and partial in (None, texts)
                partial = texts if end == start else None
            assert tokens.stop == texts.starts[end] or partial is texts
            if end < len(texts.request.lengths):
                done[texts] = end, tokens.stop
        assert scheduler.waiting == sum(len(texts.request.lengths) - at for texts, (at, _) in done.items())
    assert not done


@pytest.mark.parametrize("bulk", [[8] * 1000, [5000]])
def test_a_query_waits_one_step_for_another_tenants_work(bulk):
    scheduler = TextScheduler(16, 5, splits=True)
    for _ in range(10):
        scheduler.add(request(bulk))
    scheduler.schedule()
    query = scheduler.add(request([3], tenant=1))
    assert query in [chunk.texts for _ in range(2) for chunk in scheduler.schedule()]


def test_requests_share_a_step():
    scheduler = TextScheduler(16, 5)
    queries = [scheduler.add(request([4])) for _ in range(5)]
    assert [chunk.texts for chunk in scheduler.schedule()] == queries[:4]
