"""Decides, step by step, whether to draft, from which source and how deep."""

from typing import Literal, NamedTuple

from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.speculation.lookup import FIRST_ODDS, Lookup
from tailrace.server.scheduler.costs import StepCosts

Source = Literal["lookup", "model"]

LEAST_SPEEDUP = 1.05
LEAST_CHANCE = 0.25  # a lookup's draft that is less likely does not repay its handling
# Each source has an account, in plain steps, of the time that it saved. In debt it may not draft.
# The allowance pays for trying again, and so bounds what a source that never pays can cost.
FIRST_CREDIT, MOST_CREDIT, ALLOWANCE = 8.0, 16.0, 0.01
# What is assumed of the draft model until it is measured, and again once it has long been unused.
FIRST_ACCEPTANCE, FIRST_COST = 0.92, 0.55
LEARNING_RATE, FORGETTING_RATE = 1 / 64, 1 / 256
# Only plain steps tell what plain steps cost, so one is taken after this many, or sooner after a surprise.
CHECK_EVERY, RECHECK_AFTER, SURPRISE = 32, 2, 0.25


class Plan(NamedTuple):
    speedup: float
    source: Source
    depth: int
    drafts: dict[RequestState, list[int]]  # from lookup


class Speculation:
    def __init__(self, costs: StepCosts, max_depth: int, max_rows: int):
        self.costs, self.max_depth, self.max_rows = costs, max_depth, max_rows
        self.odds = list(FIRST_ODDS)
        self.credit: dict[Source, float] = {"lookup": FIRST_CREDIT, "model": FIRST_CREDIT}
        self.acceptance = FIRST_ACCEPTANCE  # of a draft of the draft model, if those before it were accepted
        self.model_cost = FIRST_COST  # of a pass of the draft model, in plain steps
        self.until_check = RECHECK_AFTER

    def plan(self, streams: list[RequestState], work: float, has_model: bool) -> Plan | None:
        """For a step that yields one token per stream, and would be this much work without drafts."""
        depth = min(self.max_depth, self.max_rows // len(streams) - 1)
        if depth < 1 or self.until_check <= 0:
            return None
        plans = []
        if self.credit["lookup"] > 0:
            plans.append(self._plan_lookup(streams, work, depth))
        if self.credit["model"] > 0 and has_model:
            plans.append(self._plan_model(work, depth))
        best = max(plans, key=lambda plan: plan.speedup, default=None)
        return best if best and best.speedup >= LEAST_SPEEDUP else None

    def observe_plain(self, work: float, seconds: float) -> None:
        expected = abs(seconds / self.costs.seconds(work) - 1) < SURPRISE
        self.until_check = CHECK_EVERY if expected else RECHECK_AFTER
        self.acceptance += (FIRST_ACCEPTANCE - self.acceptance) * FORGETTING_RATE
        self.model_cost += (FIRST_COST - self.model_cost) * FORGETTING_RATE
        for source in self.credit:
            self._earn(source, ALLOWANCE)

    def observe_model(self, work: float, pass_seconds: float) -> None:
        cost = min(pass_seconds / self.costs.seconds(work), 2 * self.model_cost)
        self.model_cost += (cost - self.model_cost) / 8

    def observe(self, source: Source, work: float, seconds: float, outcomes: list[tuple[int, int]]) -> None:
        """Takes each stream's counts of drafted and accepted tokens."""
        self.until_check -= 1
        tokens = 1 + sum(accepted for _, accepted in outcomes) / len(outcomes)
        # A pause of the whole machine is not the source's fault, and must not silence it for long.
        self._earn(source, max(tokens - seconds / self.costs.seconds(work), -MOST_CREDIT / 2))
        if source == "model":
            for drafted, accepted in outcomes:
                self.acceptance = 1 - (1 - self.acceptance) * (1 - LEARNING_RATE) ** accepted
                self.acceptance *= 1 - LEARNING_RATE * (accepted < drafted)

    def _earn(self, source: Source, steps: float) -> None:
        self.credit[source] = min(self.credit[source] + steps, MOST_CREDIT)

    def _slowdown(self, work: float, drafts_per_stream: float) -> float:
        return self.costs.seconds(work * (1 + drafts_per_stream)) / self.costs.seconds(work)

    def _plan_lookup(self, streams: list[RequestState], work: float, depth: int) -> Plan:
        # A draft must be likelier than the share of a step that it adds.
        least_chance = max((self._slowdown(work, depth) - 1) / depth, LEAST_CHANCE)
        drafts, expected = {}, 0.0
        for stream in streams if least_chance * LEAST_SPEEDUP < 1 else ():
            stream.lookup = stream.lookup or Lookup(stream.request, self.odds)
            drafts[stream], accepted = stream.lookup.propose(stream.tokens, depth, least_chance)
            expected += accepted
        slowdown = self._slowdown(work, sum(map(len, drafts.values())) / len(streams))
        return Plan((1 + expected / len(streams)) / slowdown, "lookup", depth, drafts)

    def _plan_model(self, work: float, max_depth: int) -> Plan:
        speedups, tokens = {}, 1.0
        for depth in range(1, max_depth + 1):
            tokens += self.acceptance**depth
            speedups[depth] = tokens / (depth * self.model_cost + self._slowdown(work, depth))
        depth = max(speedups, key=speedups.__getitem__)
        return Plan(speedups[depth], "model", depth, {})
