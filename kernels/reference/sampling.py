"""Sampling and scoring by sorting."""

import torch
from torch import Tensor

from tailrace.kernels.interface import SamplingBatch, Scores
from tailrace.kernels.interface.noise import DROPPED_BITS, MIX_FIRST, MIX_SECOND, UNIFORM_STEP

WORD = 0xFFFFFFFF


def mix(bits: Tensor) -> Tensor:
    bits = (bits ^ bits >> 16) * MIX_FIRST & WORD
    bits = (bits ^ bits >> 13) * MIX_SECOND & WORD
    return bits ^ bits >> 16


def gumbel_noise(keys: Tensor, ids: Tensor) -> Tensor:
    bits = mix(mix(ids + keys[:, None] & WORD) ^ keys[:, None] >> 32 & WORD)
    uniform = ((bits >> DROPPED_BITS).float() + 0.5) * UNIFORM_STEP
    return -torch.log(-torch.log(uniform))


def sample(logits: Tensor, sampling: SamplingBatch) -> Tensor:
    ids = torch.arange(logits.shape[1], device=logits.device)
    allowed = ids < sampling.limits[:, None]
    if sampling.allowed is not None:
        allowed &= (sampling.allowed[:, ids // 32] >> ids % 32 & 1).bool()
    logits = logits.masked_fill(~allowed, -torch.inf)

    greedy = sampling.temperature == 0
    scaled = (logits - logits.amax(1, keepdim=True)) / sampling.temperature.masked_fill(greedy, 1)[:, None]
    ranked = scaled.sort(descending=True).values
    top_k = torch.where(sampling.top_k > 0, sampling.top_k, len(ids)).clamp(max=len(ids))
    floor = ranked.gather(1, top_k[:, None].long() - 1)
    mass = ranked.masked_fill(ranked < floor, -torch.inf).softmax(1).cumsum(1)
    nucleus = (mass < sampling.top_p[:, None]).sum(1, keepdim=True).clamp(max=len(ids) - 1)
    floor = torch.where(sampling.top_p[:, None] < 1, floor.maximum(ranked.gather(1, nucleus)), floor)
    floor = floor.maximum(sampling.min_p.log()[:, None])

    noisy = (scaled + gumbel_noise(sampling.keys, ids)).masked_fill(scaled < floor, -torch.inf)
    return torch.where(greedy, logits.argmax(1), noisy.argmax(1)).int()


def score(logits: Tensor, tokens: Tensor, top: int) -> Scores:
    logprobs = logits.log_softmax(1)
    top_ids = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
    return Scores(
        logprobs.gather(1, tokens[:, None].long())[:, 0], top_ids.int(), logprobs.gather(1, top_ids)
    )
