"""How attention is cut into tasks, and that the pieces add up."""

import math
import random
from dataclasses import replace

import pytest
import torch

from tailrace.kernels.interface import PAGE_SIZE, Attention
from tailrace.kernels.triton import attention_plan
from tailrace.kernels.triton.attention_plan import NO_WINDOW, SHORT_QUERY, PlanShape, make_plan
from tailrace.server.engine.startup.self_check import deviation, noise, ragged_batch
from tests.kernels.backends import TRITON_DEVICE


def page_tables(spans, shared):
    """Sequence i has the first shared[i] pages of the one before it."""
    fresh, tables = iter(range(1, 10**6)), [[]]
    for span, count in zip(spans, shared, strict=True):
        common = tables[-1][: min(count, span.start // PAGE_SIZE)]
        tables.append(common + [next(fresh) for _ in range(len(common), math.ceil(span.stop / PAGE_SIZE))])
    return tables[1:]


def plan_of(kernels, spans, shared, shape):
    tables = page_tables(spans, shared)
    batch = ragged_batch(spans, tables, TRITON_DEVICE, padding=3)
    plan = make_plan(kernels.gpu, batch, shape)
    _, tasks, merges, partials = plan.totals.tolist()
    assert tasks <= len(plan.tasks) and merges <= len(plan.merges) and partials <= plan.partials
    return batch, tables, plan._replace(tasks=plan.tasks[:tasks], merges=plan.merges[:merges])


@pytest.mark.parametrize("seed", range(12))
def test_tasks_cover_each_visible_key_once_within_the_bounds(kernels, seed):
    rng = random.Random(seed)
    short, window = seed % 3 > 0, rng.choice([NO_WINDOW, NO_WINDOW, 500])
    shape = PlanShape(
        short, 0, window, 0, False, rng.choice([1, 3, 8]), rng.choice([16, 64]), 64, rng.choice([1, 33, 264])
    )
    starts = [rng.choice([0, 31, 256, 700, 3000]) for _ in range(rng.choice([1, 5, 70]))]
    spans = [range(start, start + rng.choice([1, 1, 8, 8, 9, 50])) for start in starts]
    batch, tables, plan = plan_of(kernels, spans, [rng.choice([0, 8, 20, 20]) for _ in spans], shape)

    reads = {}
    for sequence, first_slot, end_slot, first_key, end_key, part in plan.tasks.tolist():
        assert 0 < end_slot - first_slot <= shape.slots
        for slot in range(first_slot, end_slot):
            reads.setdefault(slot, []).append((part, first_key, end_key, sequence))
    merges, partials = dict(plan.merges.tolist()), []
    for row, (owner, position) in enumerate(
        zip(batch.sequences.tolist(), batch.positions.tolist(), strict=True)
    ):
        if owner < 0 or (len(spans[owner]) <= SHORT_QUERY) != short:
            continue
        partials += [int(plan.first_partials[row]) + part for part in range(merges.get(row, 0))]
        for slot in range(row * shape.group, (row + 1) * shape.group):
            parts, covered = sorted(reads.pop(slot)), max(position - window + 1, 0)
            assert [part for part, *_ in parts] == (list(range(merges[row])) if row in merges else [-1])
            for _, first_key, end_key, sequence in parts:
                visible = range(max(first_key, position - window + 1), min(end_key, position + 1))
                if visible:
                    pages = slice(visible.start // PAGE_SIZE, visible[-1] // PAGE_SIZE + 1)
                    assert visible.start == covered and tables[sequence][pages] == tables[owner][pages]
                    covered = visible.stop
            assert covered == position + 1
    assert not reads and sorted(partials) == list(range(len(partials)))


def test_the_layers_of_an_unrecorded_step_share_one_plan(kernels, monkeypatch):
    kernels, made = kernels.kernels, []
    monkeypatch.setattr(attention_plan, "make_plan", lambda *args: made.append(args) or make_plan(*args))
    layer = Attention(1, 1, 16, 0.25)
    for step in 1, 2:
        batch = ragged_batch([range(step)], [[1]], kernels.device)
        for _ in range(3):
            kernels.attention(noise(kernels, step + 1, 48), layer, kernels.new_cache(layer, 2), batch)
        assert len(made) == step


def test_one_long_context_fills_the_gpu(kernels):
    _, _, plan = plan_of(
        kernels, [range(33_000, 33_001)], [0], PlanShape(True, 0, NO_WINDOW, 0, False, 4, 64, 64, 33)
    )
    sizes = plan.tasks[:, 4] - plan.tasks[:, 3]
    assert 30 <= len(sizes) <= 33 and sizes.max() - sizes.min() <= 128


def test_a_common_prefix_is_read_once(kernels):
    """The first sequence has only a little in common with the rest, and must not shorten what they share."""
    spans, shared = [range(2100, 2101)] * 17, [0, 8] + [64] * 15
    _, _, plan = plan_of(kernels, spans, shared, PlanShape(True, 0, NO_WINDOW, 0, False, 4, 64, 64, 33))
    assert (plan.tasks[:, 4] - plan.tasks[:, 3]).sum() == 2101 + 2048 + 16 * (2101 - 2048)


@pytest.mark.parametrize("options", [{}, {"window": 400, "soft_cap": 2.0}], ids=["shared", "windowed"])
def test_split_and_shared_tasks_match_the_reference(kernels, options):
    layer = Attention(6, 2, 24, 0.3, sinks=torch.linspace(-2, 7, 6), **options)
    spans = [
        range(600, 601),
        range(330, 338),
        range(320, 323),
        range(500, 560),
        range(5, 6),
        range(2400, 2401),
    ]
    tables = page_tables(spans, [0, 10, 10, 10, 0, 0])
    kernels.gpu = replace(kernels.gpu, multiprocessors=40)

    def trial(candidate):
        cache = candidate.new_cache(layer, tables[-1][-1] + 1).fill_(torch.nan)
        slots = cache.permute(0, 3, 1, 2, 4) if candidate is kernels else cache  # by page and position
        for span, table in zip(spans, tables, strict=True):
            past = torch.arange(span.start)
            slots[torch.tensor(table)[past // PAGE_SIZE], past % PAGE_SIZE] = noise(
                candidate, len(past), 2, 2, 24
            )
        batch = ragged_batch(spans, tables, kernels.device)
        return candidate.attention(noise(candidate, len(batch.tokens), 10 * 24), layer, cache, batch)[:-1]

    assert deviation(kernels, trial) < 2e-3
