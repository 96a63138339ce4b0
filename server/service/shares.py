"""Divides one budget of memory among several models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tailrace.server.messages import EngineConfig, EngineError, Needs
from tailrace.server.service.choice import Listed, TextSettings

CPU_BUDGET_SHARE = 0.8  # of the free memory; the rest is for requests, and for the rest of the machine
DRAFT_SHARE = 0.25  # of what the weights leave
SWAPPED_CACHE_SHARE = 0.25  # likewise, for a model that cannot stay loaded beside all the others
USEFUL_CONTEXTS = 8  # more cache than this is rarely worth another model's place


class MemoryShare(NamedTuple):
    fixed_bytes: int
    draft_bytes: int
    cache_bytes: int

    @property
    def total(self) -> int:
        return sum(self)


def default_budget(needs: Needs) -> int:
    """On a GPU, --gpu-memory-utilization has left its margin already."""
    return int(needs.free_bytes * (CPU_BUDGET_SHARE if needs.device == "cpu" else 1))


def least_bytes(needs: Needs) -> int:
    return needs.fixed_bytes + needs.least_cache_bytes


def divide(models: Sequence[Needs], budget: int) -> list[MemoryShare]:
    """If all fit at once they get all of the budget. Otherwise each leaves room for some of the others."""
    spare = budget - sum(map(least_bytes, models))
    if spare < 0:
        return [_swapped_share(needs, budget - least_bytes(needs)) for needs in models]
    drafts: list[int] = []
    for needs in models:
        drafts.append(needs.draft_bytes if sum(drafts) + needs.draft_bytes <= DRAFT_SHARE * spare else 0)
    contexts = (spare - sum(drafts)) / (sum(needs.context_bytes for needs in models) or 1)
    return [
        MemoryShare(needs.fixed_bytes, draft, needs.least_cache_bytes + int(contexts * needs.context_bytes))
        for needs, draft in zip(models, drafts, strict=True)
    ]


def _swapped_share(needs: Needs, spare: int) -> MemoryShare:
    draft = needs.draft_bytes if needs.draft_bytes <= DRAFT_SHARE * spare else 0
    more = min(int(SWAPPED_CACHE_SHARE * spare), USEFUL_CONTEXTS * needs.context_bytes)
    return MemoryShare(needs.fixed_bytes, draft, needs.least_cache_bytes + more)


class Placement(NamedTuple):
    names: Sequence[str]
    config: EngineConfig  # held to its share
    text_settings: TextSettings
    needs: Needs
    memory_bytes: int


def place(
    listed: Sequence[Listed], surveyed: Sequence[Needs], budget: int | None
) -> tuple[list[Placement], dict[str, int]]:
    """Also returns each device's budget. Raises EngineError for a model that could never load."""
    fixed = [_with_given_cache(needs, one.config) for one, needs in zip(listed, surveyed, strict=True)]
    budgets = {needs.device: budget or default_budget(needs) for needs in fixed}
    for one, needs in zip(listed, fixed, strict=True):
        if budgets[needs.device] > needs.free_bytes:
            raise EngineError(f"--memory-budget is {budget:,}, but only {needs.free_bytes:,} bytes are free.")
        if least_bytes(needs) > budgets[needs.device]:
            raise EngineError(
                f"{one.names[0]} needs {least_bytes(needs) / 2**30:.2f} GiB, but the budget is "
                f"{budgets[needs.device] / 2**30:.2f} GiB; quantize it, or raise --memory-budget."
            )
    shares = {
        device: iter(divide([needs for needs in fixed if needs.device == device], size))
        for device, size in budgets.items()
    }
    placements = []
    for one, needs in zip(listed, fixed, strict=True):
        share = next(shares[needs.device])
        config = _held_to(share, needs, one.config)
        placements.append(Placement(one.names, config, one.text_settings, needs, share.total))
    return placements, budgets


def _cache_copies(needs: Needs, config: EngineConfig) -> int:
    """--kv-cache-memory-bytes is for each rank, and ranks on a CPU share their memory."""
    return config.tensor_parallel_size if needs.device == "cpu" else 1


def _with_given_cache(needs: Needs, config: EngineConfig) -> Needs:
    if needs.context_bytes and config.kv_cache_memory_bytes:
        given = config.kv_cache_memory_bytes * _cache_copies(needs, config)
        return replace(needs, least_cache_bytes=given, context_bytes=0)
    return needs


def _held_to(share: MemoryShare, needs: Needs, config: EngineConfig) -> EngineConfig:
    return replace(
        config,
        max_model_len=config.max_model_len and needs.max_model_len,
        kv_cache_memory_bytes=share.cache_bytes // _cache_copies(needs, config) or None,
        fill_kv_cache=config.fills_kv_cache(needs.device),  # as if it were given no size
        speculation="ngram" if config.speculation == "auto" and not share.draft_bytes else config.speculation,
    )
