"""Runs one sequence through a decoder, without the engine."""

import torch

from tailrace.kernels.interface import PAGE_SIZE, Batch
from tailrace.kernels.reference import ReferenceKernels
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.loader import load_decoder
from tests.checkpoints import VOCAB_SIZE

TOKENS = torch.randint(3, VOCAB_SIZE, (70,), generator=torch.Generator().manual_seed(0)).tolist()


def load(folder, dummy=False, **options):
    checkpoint = Checkpoint(folder, dummy)
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    return load_decoder(checkpoint, kernels, checkpoint.spec.max_positions, **options)


def logprobs(decoder, tokens=TOKENS):
    count, groups = len(tokens), len(decoder.cache_groups)
    pages = -(-count // PAGE_SIZE)
    positions = torch.arange(count, dtype=torch.int32)
    switch = decoder.spec.rotary_switch
    batch = Batch(
        tokens=torch.tensor(tokens, dtype=torch.int32),
        positions=positions,
        rotary_rows=positions + (switch if switch and count > switch else 0),
        sequences=torch.zeros_like(positions),
        starts=torch.tensor([0, count], dtype=torch.int32),
        page_tables=torch.arange(pages, dtype=torch.int32).repeat(groups, 1, 1),
        longest_query=count,
    )
    hidden = decoder.forward(batch, decoder.new_caches([pages] * groups))
    return decoder.logits(hidden, positions).log_softmax(1)
