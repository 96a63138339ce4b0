"""What a benchmark sends: closed-loop clients that continue fresh slices of prose."""

from dataclasses import dataclass, replace

# Greedy output of small models loops, which would flatter speculation.
TEMPERATURE = 0.8
TOP_K = 40


class BenchError(Exception):
    """A measurement could not be made. The message is one sentence for the user."""


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0  # a prefix common to all requests, ahead of each one's own prompt tokens

    @property
    def length(self) -> int:
        return self.shared_tokens + self.prompt_tokens + self.output_tokens

    def within(self, context: int) -> "Workload":
        """The same workload with its prompts cut to fit a model's context, the common prefix first."""
        room = context - self.output_tokens
        if room < 1:
            raise BenchError(f"{self.output_tokens} output tokens leave no room in a context of {context}.")
        own = min(self.prompt_tokens, room)
        return replace(self, prompt_tokens=own, shared_tokens=min(self.shared_tokens, room - own))

    def warm_up(self) -> "Workload":
        """A short run at the same batch size, which pays for first-use costs."""
        return Workload(self.clients, self.clients, min(self.prompt_tokens, 32), min(self.output_tokens, 8))


WORKLOADS = {
    "solo": Workload(clients=1, requests=3, prompt_tokens=64, output_tokens=128),
    "crowd": Workload(clients=32, requests=64, prompt_tokens=128, output_tokens=128),
    "long": Workload(clients=4, requests=4, prompt_tokens=4096, output_tokens=64),
    "shared": Workload(clients=16, requests=32, prompt_tokens=64, output_tokens=64, shared_tokens=2048),
    "document": Workload(clients=1, requests=2, prompt_tokens=2048, output_tokens=64),
    "team": Workload(clients=8, requests=8, prompt_tokens=128, output_tokens=128),
}


@dataclass(frozen=True)
class DrawnWorkload:
    """A workload with its prompts drawn."""

    prompts: list[list[int]]
    clients: int
    output_tokens: int


class Corpus:
    """Deals out slices of a tokenized text, so that no prompt is in a prefix cache by accident."""

    def __init__(self, tokens: list[int], start: int = 0) -> None:
        self._tokens = tokens
        self._next = start
        self._used: set[int] = set()

    def draw(self, workload: Workload) -> DrawnWorkload:
        sizes = workload.shared_tokens + workload.prompt_tokens, len(self._used) + workload.requests + 1
        if max(sizes) > len(self._tokens):
            raise BenchError(f"The text has {len(self._tokens)} tokens, too few for these prompts.")
        common = self._take(workload.shared_tokens) if workload.shared_tokens else []
        prompts = [common + self._take(workload.prompt_tokens) for _ in range(workload.requests)]
        return DrawnWorkload(prompts, workload.clients, workload.output_tokens)

    def _take(self, count: int) -> list[int]:
        length = len(self._tokens)
        while self._next % length in self._used:  # past its end the text is reused, cut at other places
            self._next += 1
        start = self._next
        self._used.add(start % length)
        self._next += count
        return [self._tokens[position % length] for position in range(start, self._next)]
