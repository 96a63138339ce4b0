"""A model's folder, checked against its own config before anything is loaded."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import ceil, prod
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from tailrace.models.config import Config, read_config
from tailrace.models.errors import CheckpointError, brief
from tailrace.models.folder import read_json
from tailrace.models.spec import ModelSpec, find
from tailrace.models.storage import FP8_SCALES, RandomTensors, TensorFiles
from tailrace.models.weights import Projection, Weight

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Masks and position tables that old versions of transformers saved.
BUFFERS = r"(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$|embed_positions\.weights$"
BAD_VALUE = (
    StrictDataclassError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


class Checkpoint:
    """With `dummy`, only config.json is read, and the weights are random."""

    def __init__(self, folder: str | Path, dummy: bool = False, overrides: Mapping[str, Any] | None = None):
        folder = Path(folder)
        try:
            config = read_config(read_json(folder / "config.json"), overrides or {})
            files = None if dummy else TensorFiles(folder, config.fp8_block)
            family = config.family(config.text, files.entries if files else ())
            self.spec = family.spec()
        except BAD_VALUE as error:
            cause = f"{brief(error)} is missing" if isinstance(error, KeyError) else brief(error)
            raise CheckpointError(f"{folder / 'config.json'} has an invalid value: {cause}.") from error

        self.dtype: torch.dtype = config.text.dtype if config.text.dtype in FLOATS else torch.float32
        self.tensors = files or RandomTensors(self.dtype)
        if files:
            _check_weights(self.spec, files, config, family.unused())
            self.dtype = _stored_dtype(self.spec, files)
        if config.text.tie_word_embeddings and not self.spec.tied:
            self._tie_equal_head()
        self.parameter_count = sum(
            prod(shape) * (2 if name.endswith("_blocks") else 1)
            for name, shape in stored_shapes(self.spec).items()
            if not name.endswith("_scales")
        )

    def read(self, weight: Weight) -> Tensor:
        """The result may be a view of a mapped file: copy it to keep it."""
        return weight.view(self.tensors.read(weight) if weight.name else torch.ones(weight.stored_shape))

    def _tie_equal_head(self) -> None:
        """A tied head was saved too. As in transformers, it is used only if it differs from the embedding."""
        embedding, head = self.spec.embedding.matrices[0], self.spec.head.matrices[0]
        if torch.equal(self.read(embedding.bands[0]), self.read(head.bands[0])):
            tied = replace(self.spec.head, matrices=(replace(head, bands=embedding.bands),))
            self.spec = replace(self.spec, head=tied)
        self.tensors.close()


def stored_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    return {weight.name: weight.stored_shape for weight in find(spec, Weight) if weight.name}


def _check_weights(spec: ModelSpec, files: TensorFiles, config: Config, unused: list[str]) -> None:
    """Every weight that the spec names is there in the right shape and type, and nothing else is."""
    expected = stored_shapes(spec)
    for name, shape in list(expected.items()):
        if name not in files.entries:
            continue
        dtype = files.entries[name].dtype
        if dtype == torch.float8_e4m3fn and config.fp8_block and len(shape) > 1:
            blocks = (ceil(size / block) for size, block in zip(shape[-2:], config.fp8_block, strict=True))
            expected[name + FP8_SCALES] = (*shape[:-2], *blocks)
        elif dtype not in ((torch.uint8,) if name.endswith(("_blocks", "_scales")) else FLOATS):
            raise CheckpointError(f"The weight {name} is stored as {dtype}, which is not supported.")

    if missing := [name for name in expected if name not in files.entries]:
        raise CheckpointError(f"The checkpoint lacks the weight {_some(missing)}.")
    for name, shape in expected.items():
        entry = files.entries[name]
        if entry.shape != shape:
            raise CheckpointError(
                f"The weight {entry.full_name} has shape {list(entry.shape)}, "
                f"but config.json implies {list(shape)}."
            )
    ignored = re.compile("|".join([BUFFERS, *unused]))
    left_over = [
        entry.full_name
        for name, entry in files.entries.items()
        if name not in expected
        and not ignored.search(name)
        and (not config.multimodal or "language_model" in entry.full_name)
    ]
    if left_over:
        raise CheckpointError(f"config.json describes no place for the weight {_some(left_over)}.")


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _stored_dtype(spec: ModelSpec, files: TensorFiles) -> torch.dtype:
    """The type of most values in the matrices, whatever the config claims. Small tensors may be wider."""
    values: Counter[torch.dtype] = Counter()
    for weight in find(tuple(find(spec, Projection)), Weight):
        entry = files.entries.get(weight.name or "")
        if entry and isinstance(entry.dtype, torch.dtype) and entry.dtype in FLOATS:
            values[entry.dtype] += prod(entry.shape[weight.expert is not None :])
    return max(values, key=values.__getitem__, default=torch.bfloat16)
