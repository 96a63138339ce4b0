"""Stored tensors by name: from a checkpoint's files, or made up."""

import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from zlib import crc32

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace.kernels.interface.packed import Packed
from tailrace.models.errors import CheckpointError, brief, damaged
from tailrace.models.folder import weight_files
from tailrace.models.formats import mxfp4
from tailrace.models.formats.stored import Entry, Index, StoredMatrix
from tailrace.models.weights import Weight

# Whether these begin a name depends only on which class saved the checkpoint.
WRAPPERS = re.compile(
    r"^((model|language_model|transformer|gpt_neox|decoder|bert|roberta|distilbert|mpnet)\.)+"
)
DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
DENSE_MODULES = "[0-9]_Dense"  # sentence-transformers' layers after pooling, each with a file of its own
# Pages of a mapped file count as the process's memory until it is closed.
MAPPED_SHARE = 0.04


class TensorFiles:
    def __init__(self, folder: Path):
        files = [folder / name for name in weight_files(folder, os.listdir(folder), str(folder))]
        for module in sorted(folder.glob(DENSE_MODULES)):
            files += [module / name for name in weight_files(module, os.listdir(module), str(module))]
        self.entries: dict[str, Entry] = {}
        self._files: dict[str, Path] = {}
        self._readers: dict[Path, Callable[[str], Tensor]] = {}
        self._unmappable: set[Path] = set()
        self._mapped_bytes = 0
        for file in files:
            prefix = "" if file.parent == folder else f"{file.parent.name}."
            for entry in self._list(file):
                name = prefix + WRAPPERS.sub("", entry.full_name)
                if name in self.entries:
                    raise CheckpointError(f"The checkpoint holds the weight {entry.full_name} twice.")
                self.entries[name], self._files[name] = entry, file
        self._mapped_limit = MAPPED_SHARE * sum(file.stat().st_size for file in files)
        self.close()

    def read(self, weight: Weight) -> Tensor:
        assert weight.name
        return self.map(weight.name, weight.expert)

    def close(self) -> None:
        self._readers.clear()

    def map(self, name: str, expert: int | None) -> Tensor:
        if self._mapped_bytes > self._mapped_limit:
            self._readers = {file: read for file, read in self._readers.items() if file in self._unmappable}
            self._mapped_bytes = 0
        file, full_name = self._files[name], self.entries[name].full_name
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
                return [Entry(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors]
            with safe_open(file, "pt") as opened:
                parts = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                return [
                    Entry(name, tuple(part.get_shape()), DTYPES.get(part.get_dtype(), part.get_dtype()))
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

    def __init__(self, weights: Iterable[Weight], dtype: torch.dtype, mxfp4_experts: bool):
        self._noise = (torch.randn(2**20, generator=torch.Generator().manual_seed(0)) * 0.02).to(dtype)
        self.entries: dict[str, Entry] = {}
        for weight in weights:
            packed = mxfp4_experts and len(weight.stored_shape) == 3
            if weight.name:
                self.entries[weight.name] = Entry(
                    weight.name, weight.stored_shape, dtype, mxfp4.BITS * packed
                )

    def read(self, weight: Weight) -> Tensor | StoredMatrix:
        assert weight.name
        shape = weight.stored_shape[weight.expert is not None :]
        if len(shape) == 1 and not weight.name.endswith("bias"):
            return torch.ones(shape, dtype=self._noise.dtype)
        start = crc32(f"{weight.name}{weight.expert}".encode()) % (len(self._noise) - sum(shape))
        values = self._noise.as_strided(shape, (1,) * len(shape), start)
        if not self.entries[weight.name].packed_bits:
            return values

        def decode(rows: Index) -> Packed:
            codes = (values.T[rows] * 1e4).int().to(torch.uint8).numpy() & 15
            return mxfp4.mxfp4(codes, np.full((len(codes), shape[0] // mxfp4.GROUP), 120))

        return StoredMatrix((shape[1], shape[0]), decode)

    def close(self) -> None:
        pass
