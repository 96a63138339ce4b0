"""A model's folder or file, checked against its own config before anything is loaded."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from math import prod
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from tailrace.kernels.interface import Band
from tailrace.models.config import Config, read_config
from tailrace.models.errors import CheckpointError, brief
from tailrace.models.folder import read_json
from tailrace.models.formats.gguf.header import Header
from tailrace.models.formats.gguf.settings import settings_folder
from tailrace.models.formats.gguf.tensors import GgufTensors
from tailrace.models.formats.quantized import QuantizedTensors
from tailrace.models.formats.stored import StoredMatrix, Tensors
from tailrace.models.spec import ModelSpec, find
from tailrace.models.storage import RandomTensors, TensorFiles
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
# The folder of small files, the config, and the tensors unless they are to be random.
Opened = Iterator[tuple[Path, Config, Tensors | None]]


class Checkpoint:
    """With `dummy`, only the config is read, and the weights are random."""

    def __init__(self, path: str | Path, dummy: bool = False, overrides: Mapping[str, Any] | None = None):
        path = Path(path)
        source = path if path.is_file() else path / "config.json"
        try:
            with (_open_gguf if path.is_file() else _open_folder)(path, dummy, overrides or {}) as opened:
                folder, config, files = opened
                family = config.family(config.text, files.entries if files else (), folder)
                self.spec, unused = family.spec(), family.unused()
        except BAD_VALUE as error:
            cause = f"{brief(error)} is missing" if isinstance(error, KeyError) else brief(error)
            raise CheckpointError(f"{source} has an invalid value: {cause}.") from error

        self.dtype: torch.dtype = config.text.dtype if config.text.dtype in FLOATS else torch.float32
        mxfp4_experts = config.quantization.get("quant_method") == "mxfp4"
        self.tensors = files or RandomTensors(find(self.spec, Weight), self.dtype, mxfp4_experts)
        if files:
            _check_weights(self.spec, files, config, unused, source.name)
            self.dtype = _stored_dtype(self.spec, files)
        self.spec = _with_packed_bits(self.spec, self.tensors)
        if isinstance(self.spec.head, Projection) and config.text.tie_word_embeddings and not self.spec.tied:
            self._tie_equal_head(self.spec.head)
        self.parameter_count = sum(map(prod, stored_shapes(self.spec).values()))

    def read(self, weight: Weight) -> Tensor:
        """As floats. The result may be a view of a mapped file: copy it to keep it."""
        stored = self.tensors.read(weight) if weight.name else torch.ones(weight.stored_shape)
        if isinstance(stored, StoredMatrix):
            stored = stored.widened().T if _transposed(weight) else stored.widened()
        return weight.view(stored)

    def band(self, weight: Weight) -> Band:
        """Rows of a matrix, as floats or as packed as the checkpoint has them."""
        stored = self.tensors.read(weight) if weight.name else None
        if isinstance(stored, StoredMatrix) and (selection := weight.selection()):
            return stored.band(selection.outputs, selection.inputs)
        return (weight.view(stored) if isinstance(stored, Tensor) else self.read(weight)).flatten(0, -2)

    def _tie_equal_head(self, projection: Projection) -> None:
        """A tied head was saved too. As in transformers, it is used only if it differs from the embedding."""
        embedding, head = self.spec.embedding.matrices[0], projection.matrices[0]
        if torch.equal(self.read(embedding.bands[0]), self.read(head.bands[0])):
            tied = replace(projection, matrices=(replace(head, bands=embedding.bands),))
            self.spec = replace(self.spec, head=tied)
        self.tensors.close()


@contextmanager
def _open_folder(folder: Path, dummy: bool, overrides: Mapping[str, Any]) -> Opened:
    stated = read_json(folder / "config.json")
    if (older := folder / "quantize_config.json").is_file():  # AutoGPTQ wrote only this one
        stated.setdefault("quantization_config", {"quant_method": "gptq"} | read_json(older))
    config = read_config(stated, overrides)
    if dummy:
        yield folder, config, None
    else:
        files = TensorFiles(folder)
        yield folder, config, QuantizedTensors(files, config.quantization) if config.quantization else files


@contextmanager
def _open_gguf(file: Path, dummy: bool, overrides: Mapping[str, Any]) -> Opened:
    header = Header(file)
    with settings_folder(header, tokenizer=False) as folder:
        config = read_config(read_json(folder / "config.json"), overrides)
        yield folder, config, None if dummy else GgufTensors(header, config)


def stored_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    return {weight.name: weight.stored_shape for weight in find(spec, Weight) if weight.name}


def _with_packed_bits(spec: ModelSpec, tensors: Tensors) -> ModelSpec:
    packed = {name: entry.packed_bits for name, entry in tensors.entries.items() if entry.packed_bits}
    marked: dict[int, Any] = {}  # a part that the spec holds twice must stay one part

    def mark(part: Any) -> Any:
        if not any(weight.name in packed for weight in find(part, Weight)):
            return part
        if isinstance(part, tuple):
            return tuple(map(mark, part))
        if isinstance(part, Weight):
            return replace(part, packed_bits=packed[str(part.name)])
        if id(part) not in marked:
            marked[id(part)] = replace(
                part, **{key.name: mark(getattr(part, key.name)) for key in fields(part)}
            )
        return marked[id(part)]

    return mark(spec) if packed else spec


def _transposed(weight: Weight) -> bool:
    selection = weight.selection()
    return bool(selection and selection.transposed)


def _check_weights(spec: ModelSpec, files: Tensors, config: Config, unused: list[str], source: str) -> None:
    """Every weight that the spec names is there in the right shape and type, and nothing else is."""
    expected = {weight.name: weight for weight in find(spec, Weight) if weight.name}
    if missing := [name for name in expected if name not in files.entries]:
        raise CheckpointError(f"The checkpoint lacks the weight {_some(missing)}.")
    for name, weight in expected.items():
        entry, shape = files.entries[name], weight.stored_shape
        if entry.dtype not in (*FLOATS, None):
            raise CheckpointError(f"The weight {name} is stored as {entry.dtype}, which is not supported.")
        if entry.by_rows and len(shape) > 1 and _transposed(weight):
            shape = (*shape[:-2], shape[-1], shape[-2])
        if entry.shape != shape:
            raise CheckpointError(
                f"The weight {entry.full_name} has shape {list(entry.shape)}, "
                f"but {source} implies {list(shape)}."
            )
    ignored = re.compile("|".join([BUFFERS, *unused]))
    left_over = [
        entry.full_name
        for name, entry in files.entries.items()
        if name not in expected
        and not ignored.search(name)
        and (not config.multimodal or "language_model" in entry.full_name)
        and not _is_zero_bias(files, name)
    ]
    if left_over:
        raise CheckpointError(f"{source} describes no place for the weight {_some(left_over)}.")


def _is_zero_bias(files: Tensors, name: str) -> bool:
    """AutoGPTQ saved one with every matrix."""
    bias = files.read(Weight(name, files.entries[name].shape)) if name.endswith(".bias") else None
    return isinstance(bias, Tensor) and not bias.any()


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _stored_dtype(spec: ModelSpec, files: Tensors) -> torch.dtype:
    """The type of most values in the matrices, whatever the config claims. Small tensors may be wider."""
    values: Counter[torch.dtype] = Counter()
    for weight in find(tuple(find(spec, Projection)), Weight):
        entry = files.entries.get(weight.name or "")
        if entry and isinstance(entry.dtype, torch.dtype) and entry.dtype in FLOATS:
            values[entry.dtype] += prod(entry.shape[weight.expert is not None :])
    return max(values, key=values.__getitem__, default=torch.bfloat16)
