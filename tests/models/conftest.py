import shutil
from functools import cache

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints import tiny_checkpoint
from tests.models.harness import edit_config, editing_weights


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A family's tiny checkpoint, made once and never changed."""
    return cache(lambda family: tiny_checkpoint(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def edited(saved, tmp_path):
    """A private copy of a family's checkpoint, with some keys of config.json set and others dropped."""

    def edit(family, drop=(), **changes):
        return edit_config(shutil.copytree(saved(family), tmp_path / family), drop, **changes)

    return edit


@pytest.fixture(scope="session")
def mxfp4(tmp_path_factory):
    """A gpt-oss checkpoint with MXFP4 experts, and the same model as transformers widens it."""
    packed, plain = (
        tiny_checkpoint("gpt_oss", tmp_path_factory.mktemp(name)) for name in ("packed", "plain")
    )
    edit_config(packed, quantization_config={"quant_method": "mxfp4"})
    generator = torch.Generator().manual_seed(0)
    with editing_weights(packed) as tensors, editing_weights(plain) as widened:
        for name in [
            name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            count, inputs, outputs = tensors.pop(name).shape
            shape = (count, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(120, 124, shape, dtype=torch.uint8, generator=generator)
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = blocks, scales
            widened[name] = convert_moe_packed_tensors(blocks, scales).float()
    return packed, plain


@pytest.fixture
def unsmoothed(monkeypatch):
    monkeypatch.setattr("tailrace.models.loader.calibrate", lambda *arguments: None)
