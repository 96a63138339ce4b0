"""Stored tensors by name: from a checkpoint's files, or made up."""

import os
import pickle
import re
import zipfile
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace.models.errors import CheckpointError, brief, damaged
from tailrace.models.folder import weight_files
from tailrace.models.weights import Weight

# Whether these begin a name depends only on which class saved the checkpoint.
WRAPPERS = re.compile(r"^((model|language_model|transformer|gpt_neox|decoder)\.)+")
DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}
FP8_SCALES = "_scale_inv"
# Pages of a mapped file count as the process's memory until it is closed.
MAPPED_SHARE = 0.04


def temporary(*shape: int, dtype: torch.dtype) -> Tensor:
    """NumPy's memory. glibc does not reuse torch's aligned blocks, so each layer would leave one resident."""
    return torch.from_numpy(np.empty(prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


class Entry(NamedTuple):
    file: Path
    full_name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a string names a type that no weight may have


class TensorFiles:
    def __init__(self, folder: Path, fp8_block: tuple[int, int] | None):
        files = [folder / name for name in weight_files(folder, os.listdir(folder), str(folder))]
        self.entries: dict[str, Entry] = {}
        self._fp8_block = fp8_block
        self._readers: dict[Path, Callable[[str], Tensor]] = {}
        self._unmappable: set[Path] = set()
        self._mapped_bytes = 0
        for file in files:
            for entry in self._list(file):
                if self.entries.setdefault(WRAPPERS.sub("", entry.full_name), entry) is not entry:
                    raise CheckpointError(f"The checkpoint holds the weight {entry.full_name} twice.")
        self._mapped_limit = MAPPED_SHARE * sum(file.stat().st_size for file in files)
        self.close()

    def read(self, weight: Weight) -> Tensor:
        assert weight.name
        tensor = self._map(weight.name, weight.expert)
        if tensor.dtype == torch.float8_e4m3fn and self._fp8_block:
            rows, columns = self._fp8_block
            scales = self._map(weight.name + FP8_SCALES, weight.expert).float()
            tensor = temporary(*tensor.shape, dtype=torch.float32).copy_(tensor)
            for band, row in zip(tensor.split(rows), scales, strict=True):
                band *= row.repeat_interleave(columns)[: band.shape[1]]
        return tensor

    def close(self) -> None:
        """Tensors that are still in use keep their file mapped. The next read opens it again."""
        self._readers.clear()

    def _map(self, name: str, expert: int | None) -> Tensor:
        if self._mapped_bytes > self._mapped_limit:
            self._readers = {file: read for file, read in self._readers.items() if file in self._unmappable}
            self._mapped_bytes = 0
        file, full_name, *_ = self.entries[name]
        if file not in self._readers:
            safe = file.suffix == ".safetensors"
            self._readers[file] = (
                safe_open(file, "pt").get_tensor if safe else self._unpickle(file).__getitem__
            )
        tensor = self._readers[file](full_name)
        tensor = tensor if expert is None else tensor[expert]
        self._mapped_bytes += tensor.nbytes
        return tensor

    def _list(self, file: Path) -> list[Entry]:
        try:
            if file.suffix != ".safetensors":
                tensors = self._unpickle(file).items()
                return [Entry(file, name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors]
            with safe_open(file, "pt") as opened:
                parts = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                return [
                    Entry(file, name, tuple(part.get_shape()), DTYPES.get(part.get_dtype(), part.get_dtype()))
                    for name, part in parts.items()
                ]
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{file} is damaged or holds more than tensors; its code is never run."
            ) from error
        except (PermissionError, FileNotFoundError) as error:
            raise CheckpointError(f"Cannot read {file}: {brief(error)}.") from error
        except (SafetensorError, OSError, RuntimeError, EOFError) as error:
            raise damaged(file) from error

    def _unpickle(self, file: Path) -> dict[str, Tensor]:
        if not zipfile.is_zipfile(file):  # saved before torch 1.6
            self._unmappable.add(file)
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=file not in self._unmappable)
        if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
            raise CheckpointError(f"{file} does not hold a plain dictionary of weights.")
        return {name: tensor.detach() for name, tensor in content.items()}


class RandomTensors:
    """Weights for benchmarks. They cost nothing: every row is a view of one run of random numbers."""

    def __init__(self, dtype: torch.dtype):
        noise = torch.randn(2**20, generator=torch.Generator().manual_seed(0))
        self._floats = (noise * 0.02).to(dtype)
        self._codes = (noise * 1000).int().to(torch.uint8)

    def read(self, weight: Weight) -> Tensor:
        assert weight.name
        shape = weight.stored_shape[weight.expert is not None :]
        if weight.name.endswith("_scales"):
            return torch.tensor(120, dtype=torch.uint8).expand(shape)
        if len(shape) == 1 and not weight.name.endswith("bias"):
            return torch.ones(shape, dtype=self._floats.dtype)
        run = self._codes if weight.name.endswith("_blocks") else self._floats
        start = crc32(f"{weight.name}{weight.expert}".encode()) % (len(run) - sum(shape))
        return run.as_strided(shape, (1,) * len(shape), start)

    def close(self) -> None:
        pass
