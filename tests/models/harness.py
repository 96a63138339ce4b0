"""Runs one sequence through a model without the engine, and edits checkpoints."""

import json
import re
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.quality import sequence_logprobs
from tailrace.kernels.reference import ReferenceKernels
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.errors import CheckpointError
from tailrace.models.loader import load_model
from tests.checkpoints import VOCAB_SIZE, reference_logprobs

TOKENS = torch.randint(3, VOCAB_SIZE, (70,), generator=torch.Generator().manual_seed(0)).tolist()


def load(folder, dummy=False, **options):
    checkpoint = Checkpoint(folder, dummy)
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    return load_model(checkpoint, kernels, checkpoint.spec.max_positions, **options)


def logprobs(model):
    return sequence_logprobs(model, TOKENS)


def assert_matches(folder, reference_folder=None):
    expected = reference_logprobs(reference_folder or folder, TOKENS)
    torch.testing.assert_close(logprobs(load(folder)), expected, atol=1e-4, rtol=0)


@contextmanager
def editing_weights(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept | changes))
    return folder


@contextmanager
def refused(cause):
    with pytest.raises(CheckpointError, match=re.escape(cause)) as caught:
        yield
    message = str(caught.value)
    assert message.endswith(".") and ". " not in message and "\n" not in message
