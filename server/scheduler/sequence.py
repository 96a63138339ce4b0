"""A request's progress, and its part in one step."""

from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Generic, TypeVar

import numpy as np

from tailrace.server.messages import Request

NO_PAGES = np.zeros((0, 0), np.int32)


class Sequence:
    """Known tokens and a count of computed ones. Steps close the gap between the two."""

    # Owned by DiskTier. As defaults of the class, they take no memory in a queued sequence.
    restored = False  # it has had its one read since it was queued
    saved = saved_state = 0  # pages and snapshots before these indices were offered
    first_saved = 0  # nanoseconds since the epoch

    def __init__(self, request: Request):
        self.request = request
        self.pending = 0  # tokens that steps in flight are sampling
        self.computed = 0  # positions that are cached once the steps in flight end
        self.limit = 0  # no position from here up is computed
        self.rotary_offset = 0
        self.unscored = len(request.prompt) - 1 if request.score_prompt else 0  # prompt logprobs still owed
        self.cached_tokens: int | None = None  # the prefix hit at first admission
        self.arrival = monotonic()
        self.queue_seconds = 0.0

        # Owned by PagedCache.
        self.table = NO_PAGES  # [groups, pages]; 0 where no page is held
        self.hashes: list[bytes] = []  # one per full page of tokens
        self.reserved = 0  # pages before this index were given to the sequence
        self.published = 0  # attention pages before this index were offered to the prefix cache
        self.kept_from: list[int] = []  # per group: pages before this index were given back
        self.fork = 0  # the position at which the sequence leaves what others have computed
        self.needs_encoding = False  # its cross pages are empty, so the encoder runs before its next chunk

    @cached_property
    def tokens(self) -> list[int]:
        """Copied on first use, so that queued choices share their prompt."""
        return list(self.request.prompt)

    @property
    def gap(self) -> int:
        return min(len(self.tokens) + self.pending, self.limit) - self.computed


S = TypeVar("S", bound=Sequence)


@dataclass(slots=True)
class Chunk(Generic[S]):
    """Positions start to end of a sequence, followed by its drafts."""

    sequence: S
    start: int
    end: int
    samples: bool  # the chunk closes the gap, so its last row and each draft yield a token
    scored: range  # the positions whose rows score the next prompt token
    drafts: list[int]
    encodes: bool = False  # the encoder first fills the sequence's cross pages
    retracted: bool = False  # what it samples does not count

    @property
    def decodes(self) -> bool:
        return self.samples and self.end - 1 == self.start >= len(self.sequence.request.prompt)
