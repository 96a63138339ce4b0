"""Drives the scheduler with a fake model whose every output depends on all that it reads from the cache."""

from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import replace

from tailrace.server.messages import Request
from tailrace.server.scheduler.costs import StepCosts
from tailrace.server.scheduler.disk import DiskTier
from tailrace.server.scheduler.layout import CacheGroup, plan_layout
from tailrace.server.scheduler.scheduler import Scheduler
from tailrace.server.scheduler.sequence import Sequence

PAGE = 4
VOCABULARY = 5
FULL, WINDOW, STATE = CacheGroup(PAGE, 1), CacheGroup(PAGE, 1, "window", 6), CacheGroup(PAGE, 1, "recurrent")


def seen(group, position):
    return range(0 if group.window is None else max(position - group.window + 1, 0), position + 1)


def plain_forward(groups, tokens, salt, switch):
    """The fake model without a cache. Each group is one layer."""
    offset = switch if switch and len(tokens) > switch else 0
    values = [hash((token, offset + position, *salt)) for position, token in enumerate(tokens)]
    for group in groups:
        if group.kind == "recurrent":
            state = 0
            values = [state := hash((state, value)) for value in values]
        else:
            values = [hash(tuple(values[i] for i in seen(group, p))) for p in range(len(values))]
    return values


def plain_generate(groups, request, switch):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(plain_forward(groups, tokens, request.cache_salt, switch)[-1] % VOCABULARY)
    return tokens[len(request.prompt) :]


class SlowStore:
    """A disk that takes some steps for each job, and fails some of its reads."""

    capacity, byte_seconds = 10**6, 0.0

    def __init__(self, simulation, rng):
        self.simulation, self.rng = simulation, rng
        self.files, self.jobs, self.pages_read = {}, deque(), 0

    def has(self, group, page_hash):
        return (group, page_hash) in self.files

    def read(self, pages):
        self.jobs.append(lambda: future.set_result([page for page in pages if self.read_page(*page)]))
        future = Future()
        return future

    def write(self, offers):
        self.jobs.append(lambda: [self.write_page(*offer.page, offer.allocations) for offer in offers])

    def work(self):
        while self.jobs and self.rng.random() < 0.7:
            self.jobs.popleft()()

    def slots(self, group, number):
        recurrent = self.simulation.layout.groups[group].kind == "recurrent"
        return [number] if recurrent else [(number, slot) for slot in range(PAGE)]

    def read_page(self, group, page_hash, number):
        if self.rng.random() < 0.05:
            self.files.pop((group, page_hash), None)
        values = self.files.get((group, page_hash), ())
        self.simulation.memory[group].update(zip(self.slots(group, number), values, strict=False))
        self.pages_read += bool(values)
        return bool(values)

    def write_page(self, group, page_hash, number, allocations):
        if number and self.simulation.scheduler.cache.pools[group].allocations[number] == allocations:
            values = [self.simulation.memory[group][slot] for slot in self.slots(group, number)]
            assert self.files.setdefault((group, page_hash), values) == values


class Simulation:
    def __init__(self, groups, pages=1000, length=200, sequences=8, step_tokens=16, in_flight=1, **options):
        self.layout = plan_layout(groups, pages, length, False, sequences, step_tokens)
        self.layout = replace(self.layout, sparing=options.pop("sparing", False))
        self.scheduler = Scheduler(self.layout, options.pop("costs", StepCosts(1000)), **options)
        self.in_flight, self.flights = in_flight, deque()
        self.memory = [{} for _ in groups]
        self.open, self.outputs, self.scores, self.sampled = {}, {}, {}, {}
        self.rows = 0

    def add_disk(self, rng):
        self.scheduler.disk = DiskTier(self.scheduler.cache, self.scheduler.costs, SlowStore(self, rng))

    @property
    def reads(self):
        return self.scheduler.disk.reads if self.scheduler.disk else {}

    def add(self, prompt, max_tokens, **fields):
        sequence = Sequence(Request(len(self.outputs), tuple(prompt), max_tokens, **fields))
        self.open[sequence], self.outputs[sequence], self.scores[sequence] = None, [], []
        self.scheduler.add(sequence)
        return sequence

    def close(self, sequence):
        del self.open[sequence]
        self.scheduler.remove(sequence)
        if self.scheduler.disk:
            self.scheduler.disk.save([sequence], ending=True)

    def run(self, limit=5000):
        for _ in range(limit):
            if not self.open:
                return
            self.step()
        raise AssertionError("The requests did not finish.")

    def step(self, draft=None):
        chunks = self.scheduler.schedule()
        if draft:
            room = self.layout.step_tokens - sum(chunk.end - chunk.start for chunk in chunks)
            for chunk in filter(lambda chunk: chunk.decodes, chunks):
                drafts = draft(chunk.sequence)[:room]
                chunk.drafts = drafts[: self.scheduler.widen(chunk, len(drafts))]
                room -= len(chunk.drafts)
        self.audit(chunks)
        self.flights.append((chunks, self.forward(chunks)))
        while len(self.flights) >= self.in_flight:
            self.finish(*self.flights.popleft())
        if self.scheduler.disk:
            self.scheduler.disk.save(chunk.sequence for chunk in chunks)
            self.scheduler.disk.store.work()
        return chunks

    def forward(self, chunks):
        rows = []
        for chunk in chunks:
            sequence = chunk.sequence
            tokens = sequence.tokens[chunk.start : chunk.end]
            tokens += [self.sampled[sequence]] if chunk.end > len(sequence.tokens) else chunk.drafts
            numbered = enumerate(tokens, chunk.start + sequence.rotary_offset)
            rows.append([hash((token, row, *sequence.request.cache_salt)) for row, token in numbered])
            self.rows += len(tokens)
        for index, group in enumerate(self.layout.groups):
            rows = (self.recur if group.kind == "recurrent" else self.attend)(index, chunks, rows)
        self.sampled = {c.sequence: values[-1] % VOCABULARY for c, values in zip(chunks, rows, strict=True)}
        return rows

    def attend(self, index, chunks, rows):
        def slot(chunk, position):
            page = chunk.sequence.table[index, position // PAGE]
            assert page
            return page, position % PAGE

        memory, group = self.memory[index], self.layout.groups[index]
        for chunk, values in zip(chunks, rows, strict=True):
            memory.update({slot(chunk, p): value for p, value in enumerate(values, chunk.start)})
        return [
            [
                hash(tuple(memory[slot(c, i)] for i in seen(group, c.start + row)))
                for row in range(len(values))
            ]
            for c, values in zip(chunks, rows, strict=True)
        ]

    def recur(self, index, chunks, rows):
        """Sequences run side by side, so none sees a state that another writes in the same step."""
        memory, written, results = self.memory[index], {}, []
        for chunk, values in zip(chunks, rows, strict=True):
            table = chunk.sequence.table[index]
            state = memory[table[(chunk.start - 1) // PAGE]] if chunk.start else 0
            results.append([state := hash((state, value)) for value in values])
            written[table[(chunk.end - 1) // PAGE]] = state
        assert 0 not in written and len(written) == len(chunks)
        memory.update(written)
        return results

    def finish(self, chunks, rows):
        for chunk, values in zip(chunks, rows, strict=True):
            sequence = chunk.sequence
            if sequence not in self.open:
                continue
            self.scores[sequence] += [values[position - chunk.start] for position in chunk.scored]
            if chunk.samples:
                sampled = [value % VOCABULARY for value in values[-1 - len(chunk.drafts) :]]
                count = next((i for i, d in enumerate(chunk.drafts) if d != sampled[i]), len(chunk.drafts))
                self.scheduler.commit(sequence, sampled[: count + 1])
                self.outputs[sequence] += sampled[: count + 1]
            prompt_done = chunk.end >= len(sequence.request.prompt)
            if prompt_done and len(self.outputs[sequence]) == sequence.request.max_tokens:
                self.close(sequence)

    def audit(self, chunks=()):
        scheduler = self.scheduler
        assert sum(chunk.end - chunk.start + len(chunk.drafts) for chunk in chunks) <= self.layout.step_tokens
        assert all(chunk.end > chunk.start and chunk.sequence in scheduler.running for chunk in chunks)
        assert len(scheduler.running) <= self.layout.max_sequences
        waiting = [sequence for queue in scheduler.waiting.values() for sequence in queue]
        assert Counter([*scheduler.running, *waiting]) == Counter(list(self.open))
        for index, pool in enumerate(scheduler.cache.pools):
            held = Counter(page for s in scheduler.running for page in s.table[index].tolist() if page)
            held.update(
                page.number for _, pages in self.reads.values() for page in pages if page.group == index
            )
            assert held == pool.holders
            assert set(pool.minor) <= set(pool.cached) - pool.shared
            assert sorted([*held, *pool.cached, *pool.freed]) == list(range(1, pool.touched + 1))
            assert pool.touched <= pool.size
            assert {page: key for key, page in pool.by_hash.items()} == pool.hash_of
            assert set(pool.cached) == set(pool.hash_of) - set(held)
