"""Compares two checkpoints of one model, matrix by matrix."""

import torch

from tailrace.models.checkpoint import Checkpoint
from tailrace.models.formats.stored import widen
from tailrace.models.sharding import shard_spec
from tailrace.models.spec import find
from tailrace.models.weights import MatrixSpec


def bands(path, rank=0, size=1):
    checkpoint = Checkpoint(path)
    matrices = find(shard_spec(checkpoint.spec, rank, size), MatrixSpec)
    return [checkpoint.band(weight) for matrix in matrices for weight in matrix.bands]


def assert_same_matrices(packed, plain):
    """To the bit: whole, as the second of two ranks has them, and read in two slices."""
    for rank, size in (0, 1), (1, 2):
        for ours, expected in zip(bands(packed, rank, size), bands(plain, rank, size), strict=True):
            values = torch.cat([widen(ours[:1]), widen(ours[1:])] if ours.shape[0] > 1 else [widen(ours[:])])
            torch.testing.assert_close(values.float(), widen(expected[:]), atol=0, rtol=0)
