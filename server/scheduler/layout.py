"""What each kind of cache group needs, and how a memory budget is divided among the groups."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Literal

from tailrace.server.messages import EngineError

LEAST_SHARE = 0.25  # of the context's pages


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers that share a page table.

    A `full` cache keeps every token's keys and values, and a `window` only the latest. A `recurrent` page
    holds the state after its last computed token. A `cross` cache holds the encoder's prompt, written once.
    """

    page_size: int
    page_bytes: int
    kind: Literal["full", "window", "recurrent", "cross"] = "full"
    window: int | None = None

    @property
    def slides(self) -> bool:
        return self.kind in ("window", "recurrent")

    def first_page(self, position: int) -> int:
        """The earliest page that a step from this position reads."""
        reach = 1 if self.kind == "recurrent" else position if self.window is None else self.window - 1
        return max(position - reach, 0) // self.page_size

    def peak_pages(self, length: int, step_tokens: int) -> int:
        """The most that a sequence holds at once on its way to this length."""
        if self.kind == "recurrent":
            return 2
        if self.window is not None:
            length = min(length, self.window + step_tokens + self.page_size)
        return ceil(length / self.page_size)


@dataclass(frozen=True, slots=True)
class Layout:
    groups: list[CacheGroup]
    pages: list[int]  # per group, not counting page 0
    max_model_len: int
    max_sequences: int
    step_tokens: int
    sparing: bool = False  # finished sequences keep only part of the pools


def plan_layout(
    groups: list[CacheGroup], budget: int, length: int, explicit: bool, max_sequences: int, step_tokens: int
) -> Layout:
    """Makes room for one sequence of the longest length that fits, and shares out the rest."""
    attention_bytes = sum(group.page_bytes for group in groups if group.kind != "recurrent")

    def pages(length: int, share: int) -> list[int]:
        """Attention groups get `share` pages each, and recurrent states as many bytes as all of those."""
        counts = []
        for group in groups:
            wanted = share * attention_bytes // group.page_bytes if group.kind == "recurrent" else share
            # Twice what the sequences can hold leaves as much again for the prefix cache.
            peak, useful = (
                group.peak_pages(length, step_tokens),
                2 * max_sequences * group.peak_pages(length, 1),
            )
            counts.append(max(peak, min(wanted, peak + useful)))
        return counts

    def largest(bound: int, counts: Callable[[int], list[int]]) -> int:
        def size(value: int) -> int:
            return sum(n * group.page_bytes for n, group in zip(counts(value), groups, strict=True))

        return bisect_right(range(1, bound + 1), budget, key=size)

    # Unless it was asked for, the longest context must leave windows and states room for many short ones.
    least_share = 0 if explicit else LEAST_SHARE / groups[0].page_size
    fitting = largest(length, lambda length: pages(length, int(length * least_share)))
    if fitting < (length if explicit else min(length, 2)):
        raise EngineError(
            f"The {max(budget, 0) / 2**20:,.1f} MiB for the KV cache hold {fitting:,} tokens, too few for a "
            f"context of {length:,}: lower --max-model-len or give the cache more memory."
        )
    share = largest(budget, lambda share: pages(fitting, share))
    return Layout(groups, pages(fitting, share), fitting, max_sequences, step_tokens)
