"""What the scheduler prefers: cache hits, fairness between tenants and short stalls."""

import pytest

from tailrace.server.messages import EngineError
from tailrace.server.scheduler.costs import StepCosts
from tailrace.server.scheduler.layout import CacheGroup, plan_layout
from tailrace.server.scheduler.pool import PagePool
from tailrace.server.scheduler.scheduler import STEP_SECONDS
from tests.scheduler.simulation import FULL, PAGE, STATE, WINDOW, Simulation

EVERY_KIND = pytest.mark.parametrize("groups", [[FULL], [WINDOW], [WINDOW, FULL], [STATE, FULL]])


@EVERY_KIND
@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_later_turn_reuses_the_prompt_and_the_reply(groups, in_flight):
    simulation = Simulation(groups, in_flight=in_flight)
    first = simulation.add(range(30), 21)
    simulation.run()
    with_reply = simulation.add([*first.tokens, 1, 2, 3], 1)
    without_reply = simulation.add([*range(30), 9, 9, 9], 1)
    simulation.run()
    assert (with_reply.cached_tokens, without_reply.cached_tokens) == (48, 28)


@EVERY_KIND
@pytest.mark.parametrize("step_tokens", [16, 200])
def test_choices_that_arrive_together_compute_their_prompt_once(groups, step_tokens):
    simulation = Simulation(groups, step_tokens=step_tokens)
    for _ in range(4):
        simulation.add(range(42), 1)
    simulation.run()
    assert simulation.rows == 40 + 4 * 2


def test_a_recurrent_model_learns_where_prompts_fork():
    simulation = Simulation([STATE, FULL], step_tokens=200)
    sequences = [simulation.add([*range(9), *[100 + n] * 20], 1) for n in range(4)]
    simulation.run()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 8, 8]


def test_other_salts_and_scoring_requests_take_no_hits():
    simulation = Simulation([FULL])
    variants = [{}, {"cache_salt": b"other"}, {"score_prompt": True}, {}]
    sequences = [simulation.add(range(21), 1, **fields) for fields in variants]
    simulation.run()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 0, 20]


def test_windows_and_states_hold_few_pages_however_long_the_reply():
    simulation = Simulation([WINDOW, STATE, FULL])
    simulation.add(range(5), 150)
    window, state, _ = simulation.scheduler.cache.pools
    while simulation.open:
        simulation.step()
        assert len(window.holders) <= 3 and len(state.holders) <= 2
    assert state.touched <= 5


def test_freed_pages_go_out_before_untouched_ones_and_cached_ones_last():
    pool = PagePool(4)
    assert [pool.allocate() for _ in range(3)] == [1, 2, 3]
    pool.publish(1, b"kept")
    for page in (1, 3, 2):
        pool.release(page)
    assert [pool.allocate() for _ in range(4)] == [2, 3, 4, 1]
    assert not pool.by_hash


@pytest.mark.parametrize(
    ("limits", "prompt"),
    [
        ({"sequences": 4}, 4),
        ({"sequences": 4, "step_tokens": 4}, 4),
        ({"pages": 100, "sequences": 16}, 80),
        ({"step_tokens": 8}, 150),
    ],
    ids=["slots", "rows", "pages", "prompts"],
)
def test_a_flood_of_long_requests_does_not_hold_up_another_tenant(limits, prompt):
    simulation = Simulation([FULL], **limits)
    for n in range(50):
        simulation.add([n] * prompt, 200 - prompt, tenant=1)
    for _ in range(25):
        simulation.step()
    newcomer = simulation.add([99] * 8, 4, tenant=2)
    for _ in range(14):
        simulation.step()
    assert newcomer not in simulation.open


@pytest.mark.parametrize("same_prompts", [True, False], ids=["twins", "others"])
def test_long_prompts_of_one_tenant_do_not_hold_up_the_first_token_of_another(same_prompts):
    simulation = Simulation([FULL], length=2000, step_tokens=32)
    simulation.add([9], 100, tenant=2)
    simulation.add([8] * 2, 1, tenant=3)  # leaves most of its share, which must not go to a second prompt
    for n in range(3):
        simulation.add([0 if same_prompts else n] * 600, 1, tenant=1)
    for _ in range(3):
        simulation.step()
    short = simulation.add([7] * 8, 1, tenant=2)
    simulation.step()
    assert short not in simulation.open


def test_the_many_streams_of_one_tenant_take_turns_beside_another():
    costs = StepCosts(context_per_row=10, row_seconds=0.005)
    simulation = Simulation([FULL], sequences=40, step_tokens=512, costs=costs)
    many = [simulation.add(range(40), 60, tenant=1) for _ in range(30)]
    while any(sequence.gap > 1 for sequence in many):
        simulation.step()
    assert len(simulation.step()) == 30
    other = simulation.add([1], 20, tenant=2)
    simulation.step()
    steps = [simulation.step() for _ in range(4)]
    for chunks in steps:
        assert other in [chunk.sequence for chunk in chunks]
        assert costs.seconds(costs.work(chunks)) < 1.25 * STEP_SECONDS
    assert {chunk.sequence for chunks in steps for chunk in chunks} == {*many, other}


def test_tenants_take_turns_at_a_single_slot():
    simulation = Simulation([FULL], sequences=1)
    for tenant in (1, 1, 1, 2, 2, 3):
        simulation.add([tenant], 1, tenant=tenant)
    assert [simulation.step()[0].sequence.request.tenant for _ in range(6)] == [1, 2, 3, 1, 2, 1]


def test_more_tenants_than_a_step_has_rows_are_still_admitted_beside_a_stream():
    simulation = Simulation([FULL], step_tokens=64, costs=StepCosts(1000, row_seconds=0.01))
    simulation.add([0], 100)
    simulation.step()
    for tenant in range(100):
        simulation.add([1, 2, 3], 1, tenant=tenant)
    assert len(simulation.step()) == 8


def test_a_long_prompt_is_cut_by_cost_only_while_others_stream():
    costs = StepCosts(context_per_row=400, floor_seconds=0.014, row_seconds=0.0014)
    simulation = Simulation([WINDOW], length=2000, step_tokens=512, costs=costs)
    simulation.add(range(600), 100)
    assert simulation.step()[0].end == 512
    simulation.step()
    prompt = simulation.add(range(1, 1500), 1)
    seconds = []
    while prompt in simulation.open:
        chunks = simulation.step()
        assert chunks[0].decodes
        seconds.append(costs.seconds(costs.work(chunks)))
    assert 0.9 * STEP_SECONDS < min(seconds[:-1]) <= max(seconds) < 1.25 * STEP_SECONDS


def test_costs_converge_on_the_measured_steps_and_shrug_off_a_pause():
    truth, costs = StepCosts(1000, 0.05, 0.0002), StepCosts(1000)
    for work in [1, 500] * 30:
        costs.observe(work, truth.seconds(work))
    assert costs.seconds(100) == pytest.approx(truth.seconds(100), rel=0.02)
    costs.observe(1, 60.0)
    assert costs.seconds(1) < 1.25 * truth.seconds(1)


def test_the_context_is_capped_by_the_pool_unless_it_was_asked_for():
    groups = [CacheGroup(PAGE, 10), CacheGroup(PAGE, 50, "window", 8)]
    layout = plan_layout(groups, 1000, 10_000, False, 4, 8)
    assert (layout.max_model_len, layout.pages) == (45 * PAGE, [45, 11])
    assert plan_layout(groups, 1000, 75 * PAGE, True, 4, 8).pages == [75, 5]
    with pytest.raises(EngineError, match="hold 300 tokens, too few for a context of 301"):
        plan_layout(groups, 1000, 301, True, 4, 8)
    with pytest.raises(EngineError, match="hold 0 tokens"):
        plan_layout(groups, 5, 10_000, False, 4, 8)
