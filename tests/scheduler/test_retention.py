"""What finished sequences keep, at a real model's sizes, and when the disk is worth reading."""

import random

from tailrace.server.messages import Request
from tailrace.server.scheduler.costs import StepCosts
from tailrace.server.scheduler.layout import CacheGroup, Layout
from tailrace.server.scheduler.scheduler import Scheduler
from tailrace.server.scheduler.sequence import Sequence
from tests.scheduler.simulation import FULL, Simulation

PAGE = 32


def new_scheduler(sparing=True):
    return Scheduler(Layout([CacheGroup(PAGE, 1)], [50_000], 131_072, 16, 2048, sparing), StepCosts(1000))


def missed(scheduler, topic, length):
    """Runs a prompt, and returns how many of its full pages were computed."""
    sequence = Sequence(Request(0, (topic,) * (length + 1), 0))
    scheduler.add(sequence)
    while scheduler.schedule():
        pass
    scheduler.remove(sequence)
    return (length - sequence.cached_tokens) // PAGE


def touched_tokens(scheduler):
    return scheduler.cache.pools[0].touched * PAGE


def test_prompts_that_never_return_reuse_their_memory():
    scheduler, unbounded = new_scheduler(), new_scheduler(sparing=False)
    for topic in range(200):
        missed(scheduler, topic, 256), missed(unbounded, topic, 256)
    assert touched_tokens(scheduler) < 4096 + 512 and touched_tokens(unbounded) > 200 * 256
    for topic in range(200, 240):
        missed(scheduler, topic, 4096)
    assert touched_tokens(scheduler) < 32_768 + 2 * 4096


def test_short_prompts_push_out_neither_a_long_one_nor_a_shared_one():
    scheduler = new_scheduler()
    missed(scheduler, 0, 8000), missed(scheduler, 1, 512), missed(scheduler, 1, 512)
    for topic in range(2, 400):
        missed(scheduler, topic, 256)
    assert missed(scheduler, 0, 8000) == missed(scheduler, 1, 512) == 0


def test_a_few_agents_keep_their_prompts_however_long():
    scheduler = new_scheduler()
    rounds = [sum(missed(scheduler, agent, 64_000) for agent in range(4)) for _ in range(2)]
    assert rounds == [8000, 0]


def test_more_is_kept_once_evicted_pages_are_needed_again():
    for agents, length in (12, 8000), (60, 512):
        scheduler = new_scheduler()
        rounds = [sum(missed(scheduler, agent, length) for agent in range(agents)) for _ in range(3)]
        assert rounds[1] > 0 and rounds[2] == 0


def test_a_disk_that_is_slower_than_computing_is_read_only_now_and_then():
    first = Simulation([FULL])
    first.add_disk(random.Random(0))
    first.add(range(41), 20)
    first.run()
    byte_seconds, hits = 0.02, []
    for _ in range(20):
        restarted = Simulation([FULL])
        restarted.add_disk(random.Random(0))
        store = restarted.scheduler.disk.store
        store.files, store.byte_seconds = dict(first.scheduler.disk.store.files), byte_seconds
        sequence = restarted.add(range(41), 1)
        restarted.run()
        byte_seconds = store.byte_seconds
        hits.append(sequence.cached_tokens)
    assert hits[0] == 0 and hits[-1] > 0
