"""One scheduler with no phases: each step spends a budget on closing the gaps of sequences."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Set
from math import ceil
from time import monotonic
from typing import Generic

from tailrace.server.scheduler.cache import PagedCache
from tailrace.server.scheduler.costs import StepCosts
from tailrace.server.scheduler.disk import DiskTier
from tailrace.server.scheduler.layout import Layout
from tailrace.server.scheduler.sequence import Chunk, S

STEP_SECONDS = 0.25  # what a step may take while streams wait for it
LEAST_WORK = 32  # prompts get this much even so, since smaller chunks waste the machine
NOTHING = range(0)


class Budget:
    """What a step has left for prompts, once each running sequence has one row. Tenants get equal shares."""

    def __init__(self, rows: int, work: float, tenants: int):
        self.rows = rows
        self.work = work
        self.tenant_rows: dict[int, int] = defaultdict(lambda: ceil(rows / tenants))
        self.tenant_work: dict[int, float] = defaultdict(lambda: max(work / tenants, LEAST_WORK))

    def affords(self, tenant: int, row_work: float) -> int:
        work = min(self.work, self.tenant_work[tenant])
        return max(int(min(self.rows, self.tenant_rows[tenant], work / row_work)), 0)

    def spend(self, tenant: int, rows: int, row_work: float) -> None:
        self.rows -= rows
        self.work -= rows * row_work
        self.tenant_rows[tenant] -= rows
        self.tenant_work[tenant] -= rows * row_work


class Scheduler(Generic[S]):
    """At most one step may be in flight when the next is scheduled."""

    def __init__(
        self, layout: Layout, costs: StepCosts, prefix_caching: bool = True, rotary_switch: int | None = None
    ):
        self.layout = layout
        self.costs = costs
        self.rotary_switch = rotary_switch
        self.cache = PagedCache(layout, prefix_caching)
        self.disk: DiskTier | None = None
        self.running: dict[S, int] = {}  # oldest first, with the last step that each had a part in
        self.steps = 0
        self.waiting: dict[int, OrderedDict[S, None]] = {}  # by tenant, the longest unserved first
        self.slots: Counter[int] = Counter()  # running sequences by tenant
        self.blocked: S | None = None  # found no room, and nothing has left since
        self.preemptions = self.prefix_queries = self.prefix_hits = 0

    @property
    def totals(self) -> tuple[int, int, int]:
        return self.preemptions, self.prefix_queries, self.prefix_hits

    def add(self, sequence: S) -> None:
        request = sequence.request
        sequence.limit = len(request.prompt) + max(request.max_tokens - 1, 0)
        # Under LongRoPE all positions change their rotation once the sequence outgrows the switch.
        if self.rotary_switch and len(sequence.tokens) > self.rotary_switch:
            sequence.rotary_offset, sequence.hashes = self.rotary_switch, []
        elif self.rotary_switch:
            sequence.limit = min(sequence.limit, self.rotary_switch)
        if request.tenant not in self.waiting:
            self.waiting[request.tenant], self.blocked = OrderedDict(), None
        self.waiting[request.tenant][sequence] = None

    def remove(self, sequence: S) -> None:
        """The one way out, for sequences that finish, fail, are aborted or are preempted."""
        tenant = sequence.request.tenant
        if sequence in self.running:
            del self.running[sequence]
            self.slots[tenant] -= 1
            self.cache.release(sequence)
        elif sequence in self.waiting.get(tenant, ()):
            del self.waiting[tenant][sequence]
            if not self.waiting[tenant]:
                del self.waiting[tenant]
        self.blocked = None

    def schedule(self, paused: Set[S] = frozenset()) -> list[Chunk[S]]:
        """Paused sequences keep their pages and their place, and have no part in the step."""
        self.steps += 1
        if self.disk and self.disk.collect():
            self.blocked = None
        self._make_room_for_the_poorest()
        paused = paused | self._beyond_their_share(paused)
        budget, chunks, preemptions = self._budget(paused), [], self.preemptions
        unserved = list(reversed(self.running))
        while unserved:
            sequence = unserved.pop()
            if not (rows := sequence.gap) or sequence in paused:
                continue
            self.cache.settle(sequence)
            end = self._chunk_end(sequence, budget, granted=1) if rows > 1 else sequence.computed + 1
            while not self.cache.reserve(sequence, end):
                # Sequences already in the step are safe, since others may share what they compute.
                victim = self._victim(unserved or [sequence])
                self._preempt(victim)
                if victim is sequence:
                    break
                unserved.remove(victim)
            else:
                chunks.append(self._advance(sequence, end))
        if self.waiting and self.preemptions == preemptions:
            self._admit(budget, chunks)
        return chunks

    def widen(self, chunk: Chunk[S], drafts: int) -> int:
        """Makes room for up to this many drafts after a chunk, at nobody's expense."""
        drafts = min(drafts, chunk.sequence.limit - chunk.end)
        return drafts if self.cache.reserve(chunk.sequence, chunk.end + drafts) else 0

    def commit(self, sequence: S, tokens: list[int]) -> None:
        """Takes what a chunk sampled. All but the last token are accepted drafts, and so are computed."""
        sequence.pending -= 1
        sequence.computed += len(tokens) - 1
        sequence.tokens += tokens
        if self.rotary_switch and len(sequence.tokens) == self.rotary_switch + 1:
            self._requeue(sequence)

    def retract(self, chunk: Chunk[S]) -> None:
        """Gives up what a chunk of the latest step samples. A later step computes its last row again."""
        chunk.retracted = True
        chunk.sequence.pending -= 1
        if self.cache.recurrent:  # the state has moved on
            self._requeue(chunk.sequence)
        else:
            chunk.sequence.computed -= 1

    def _beyond_their_share(self, paused: Set[S]) -> set[S]:
        """Beside other tenants, the streams of one take turns if together they would make a step long."""
        if len(+self.slots) < 2:
            return set()
        share = max(STEP_SECONDS / self.costs.row_seconds, LEAST_WORK)
        spent: dict[int, float] = defaultdict(float)
        beyond = set()
        for sequence in sorted(self.running, key=self.running.__getitem__):
            if sequence.gap == 1 and sequence not in paused:
                if spent[sequence.request.tenant] >= share:
                    beyond.add(sequence)
                spent[sequence.request.tenant] += self.costs.row_work(sequence.computed)
        return beyond

    def _budget(self, paused: Set[S]) -> Budget:
        rows = self.layout.step_tokens - len(self.running)
        tenants = {sequence.request.tenant for sequence in self.running if sequence.gap > 1}
        if self.blocked is None:
            tenants.update(self.waiting)
        work = float("inf")
        if tenants and (streams := [sequence for sequence in self.running if sequence.gap == 1]):
            whole = STEP_SECONDS / self.costs.row_seconds
            decoding = sum(self.costs.row_work(stream.computed) for stream in streams if stream not in paused)
            # Where the streams alone take that long, prompts still get a third of the step.
            work = max(whole - decoding, decoding / 2, LEAST_WORK)
        return Budget(rows, work, len(tenants) or 1)

    def _chunk_end(self, sequence: S, budget: Budget, granted: int) -> int:
        tenant, row_work = sequence.request.tenant, self.costs.row_work(sequence.computed)
        rows = min(sequence.gap, max(granted + budget.affords(tenant, row_work), 1))
        end = self.cache.cut(sequence, sequence.computed + rows)
        budget.spend(tenant, end - sequence.computed - granted, row_work)
        return end

    def _advance(self, sequence: S, end: int) -> Chunk[S]:
        start, sequence.computed = sequence.computed, end
        self.running[sequence] = self.steps
        self.cache.publish(sequence)
        samples = end == len(sequence.tokens) + sequence.pending and sequence.request.max_tokens > 0
        sequence.pending += samples
        scored = NOTHING
        if sequence.unscored:
            last = len(sequence.request.prompt) - 1
            scored = range(last - sequence.unscored, min(end, last))
            sequence.unscored -= len(scored)
        encodes, sequence.needs_encoding = sequence.needs_encoding, False
        return Chunk(sequence, start, end, samples, scored, [], encodes)

    def _next_waiting(self, skipped: set[int]) -> S | None:
        tenants = [tenant for tenant in self.waiting if tenant not in skipped]
        return next(iter(self.waiting[min(tenants, key=self.slots.__getitem__)])) if tenants else None

    def _admit(self, budget: Budget, chunks: list[Chunk[S]]) -> None:
        unfinished = [chunk.sequence for chunk in chunks if chunk.end < len(chunk.sequence.tokens)]
        skipped: set[int] = set()  # tenants that wait for something other than room
        while (sequence := self._next_waiting(skipped)) and sequence is not self.blocked:
            tenant = sequence.request.tenant
            if len(self.running) == self.layout.max_sequences:
                self.blocked = sequence
                return
            if not budget.affords(tenant, 1) or (self.disk and self.disk.is_reading(sequence)):
                skipped.add(tenant)
                continue
            hit = self.cache.match(sequence)
            missing = sequence.hashes[hit : hit + 1]
            if missing and not sequence.unscored and self._coming(missing[0], hit, unfinished):
                skipped.add(tenant)
                continue
            owed_tokens = sum(other.gap for other in unfinished)
            if self.disk and self.disk.restore(sequence, hit, len(self.running), owed_tokens):
                skipped.add(tenant)
                continue
            if not self.cache.admit(sequence, hit, len(self.running), owed_tokens):
                self.blocked = sequence
                return
            self._start(sequence)
            end = self._chunk_end(sequence, budget, granted=0)
            self.cache.reserve(sequence, end)
            if sequence.needs_encoding:  # which cannot be cut into chunks, and so may overdraw the budget
                budget.spend(tenant, len(sequence.request.encoder_prompt), 1)
            chunks.append(self._advance(sequence, end))
            if sequence.gap > sequence.pending:
                unfinished.append(sequence)

    def _coming(self, page_hash: bytes, index: int, unfinished: list[S]) -> bool:
        """Whether a running sequence is about to provide this page, which is then worth waiting for."""
        return any(other.hashes[index : index + 1] == [page_hash] for other in unfinished)

    def _start(self, sequence: S) -> None:
        tenant = sequence.request.tenant
        queue = self.waiting.pop(tenant)
        del queue[sequence]
        if queue:
            self.waiting[tenant] = queue
        self.slots[tenant] += 1
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            sequence.queue_seconds = monotonic() - sequence.arrival
            self.prefix_queries += len(sequence.tokens)
            self.prefix_hits += sequence.computed

    def _make_room_for_the_poorest(self) -> None:
        if (
            self.blocked is not None
            and max(self.slots.values(), default=0) > self.slots[self.blocked.request.tenant] + 1
        ):
            self._preempt(self._victim(list(reversed(self.running))))

    def _victim(self, youngest_first: list[S]) -> S:
        return max(youngest_first, key=lambda sequence: self.slots[sequence.request.tenant])

    def _preempt(self, sequence: S) -> None:
        self.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: S) -> None:
        self.remove(sequence)
        sequence.restored, sequence.saved, sequence.saved_state = False, 0, 0
        self.add(sequence)
        self.waiting[sequence.request.tenant].move_to_end(sequence, last=False)
