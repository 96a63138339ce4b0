"""What each kind of cache group needs, and how a memory budget is divided among the groups."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from tailrace.server.messages import EngineError

PAGES_PER_STATE = 16  # a recurrent state is large, so there is one to this many attention pages
STATES_PER_SEQUENCE = 4  # two to step with, and snapshots at the ends of the prompt and the reply


@dataclass(frozen=True, slots=True)
class Group:
    """Layers that share a page table. A recurrent page holds the state after its last computed token."""

    page_size: int
    page_bytes: int
    window: int | None = None
    recurrent: bool = False

    @property
    def slides(self) -> bool:
        return self.recurrent or self.window is not None

    def first_page(self, position: int) -> int:
        """The earliest page that a step from this position reads."""
        reach = 1 if self.recurrent else position if self.window is None else self.window - 1
        return max(position - reach, 0) // self.page_size

    def peak_pages(self, length: int, step_tokens: int) -> int:
        """The most that a sequence holds at once on its way to this length."""
        if self.recurrent:
            return 2
        if self.window is not None:
            length = min(length, self.window + step_tokens + self.page_size)
        return -(-length // self.page_size)


@dataclass(frozen=True, slots=True)
class Layout:
    groups: list[Group]
    pages: list[int]  # per group, not counting page 0
    max_model_len: int
    max_sequences: int
    step_tokens: int


def plan_layout(
    groups: list[Group], budget: int, length: int, explicit: bool, max_sequences: int, step_tokens: int
) -> Layout:
    """Makes room for one sequence of the longest length that fits, and shares out the rest."""

    def pages(length: int, spare: int) -> list[int]:
        counts = []
        for group in groups:
            peak = group.peak_pages(length, step_tokens)
            if group.recurrent:
                counts.append(peak + min(spare // PAGES_PER_STATE, max_sequences * STATES_PER_SEQUENCE))
            else:
                # Twice what the sequences can hold leaves as much again for the prefix cache.
                counts.append(peak + min(spare, 2 * max_sequences * group.peak_pages(length, 1)))
        return counts

    def largest(bound: int, counts: Callable[[int], list[int]]) -> int:
        def size(value: int) -> int:
            return sum(n * group.page_bytes for n, group in zip(counts(value), groups, strict=True))

        return bisect_right(range(1, bound + 1), budget, key=size)

    fitting = largest(length, lambda length: pages(length, 0))
    if fitting < (length if explicit else min(length, 2)):
        raise EngineError(
            f"The {max(budget, 0) / 2**20:,.1f} MiB for the KV cache hold {fitting:,} tokens, too few for a "
            f"context of {length:,}: lower --max-model-len or give the cache more memory."
        )
    spare = largest(budget, lambda spare: pages(fitting, spare))
    return Layout(groups, pages(fitting, spare), fitting, max_sequences, step_tokens)
