"""A GGUF file's metadata and its list of tensors.

The `gguf` package's reader makes arrays for each string, and so takes many seconds over a vocabulary.
"""

import mmap
import struct
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from tailrace.models.errors import CheckpointError, damaged
from tailrace.models.folder import GGUF_MAGIC
from tailrace.models.formats.gguf.files import parts

VERSIONS = (2, 3)
LENGTH = struct.Struct("<Q")
REQUIRED: Any = object()


class TensorInfo(NamedTuple):
    name: str
    file: Path
    offset: int
    shape: tuple[int, ...]  # outermost first, as in torch
    type: GGMLQuantizationType

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def row_bytes(self) -> int:
        values, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // values * size

    @property
    def nbytes(self) -> int:
        return prod(self.shape[:-1]) * self.row_bytes

    def map(self) -> np.ndarray:
        """Bytes, [..., row bytes]. Their pages leave the process's memory with the last view of them."""
        shape = (*self.shape[:-1], self.row_bytes)
        return np.asarray(np.memmap(self.file, np.uint8, "c", self.offset, shape))


class Header:
    """Of a whole model, whichever part of a split one is named."""

    def __init__(self, path: Path):
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, TensorInfo] = {}
        files = [path.with_name(name) for name in parts(path.name)]
        for file in files:
            try:
                with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data:
                    self._read(file, _Cursor(data))
            except OSError as error:
                raise CheckpointError(f"Cannot read {file}: {error.strerror}.") from error
            except (struct.error, ArithmeticError, LookupError, RecursionError, ValueError) as error:
                raise damaged(file) from error
        if (count := self.metadata.get("split.count", 0)) > len(files):
            raise CheckpointError(
                f"{path} is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf."
            )
        self.architecture: str = self.metadata.get("general.architecture", "")

    def value(self, key: str, default: Any = REQUIRED) -> Any:
        """A key that starts with a dot is one of the architecture's."""
        key = self.architecture + key if key.startswith(".") else key
        if key not in self.metadata and default is REQUIRED:
            raise CheckpointError(f"{self.path} lacks the key {key}.")
        return self.metadata.get(key, default)

    def tensor(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise CheckpointError(f"{self.path} lacks the weight {name}.")
        return self.tensors[name]

    def _read(self, file: Path, cursor: "_Cursor") -> None:
        magic, version, tensor_count, key_count = cursor.unpack("4sIQQ")
        if magic != GGUF_MAGIC:
            raise CheckpointError(f"{file} is not a GGUF file; download it again.")
        if version not in VERSIONS:
            kind = "big-endian" if version % 2**16 == 0 else f"of version {version}"
            raise CheckpointError(f"{file} is {kind}; only little-endian GGUF 2 and 3 are supported.")
        metadata = {cursor.string(): cursor.value(*cursor.unpack("I")) for _ in range(key_count)}
        self.metadata = metadata | self.metadata

        tensors = [cursor.tensor(file) for _ in range(tensor_count)]
        start = cursor.position + -cursor.position % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        for tensor in tensors:
            if start + tensor.offset + tensor.nbytes > cursor.size:
                raise damaged(file)
            self.tensors[tensor.name] = tensor._replace(offset=start + tensor.offset)


class _Cursor:
    def __init__(self, data: mmap.mmap):
        self.data, self.size, self.position = data, len(data), 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self.data, self.position)
        self.position += struct.calcsize("<" + layout)
        return values

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        """The loop runs for each token and merge, so it calls nothing of ours."""
        data, end, strings = self.data, self.position, []
        for _ in range(count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(data, end)[0]
            if end > self.size:
                raise IndexError(end)
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(kind, 1)[0]
        kind, count = self.unpack("IQ")
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind == GGUFValueType.ARRAY:
            return [self.value(kind) for _ in range(count)]
        return self._numbers(kind, count)

    def tensor(self, file: Path) -> TensorInfo:
        name, (rank,) = self.string(), self.unpack("I")
        *sizes, kind, offset = self.unpack(f"{rank}QIQ")
        if kind not in GGML_QUANT_SIZES:
            raise CheckpointError(f"The weight {name} is stored as GGUF type {kind}, which is not supported.")
        if 0 in sizes or sizes[0] % GGML_QUANT_SIZES[kind][0]:
            raise damaged(file)
        return TensorInfo(name, file, offset, tuple(reversed(sizes)), GGMLQuantizationType(kind))

    def _numbers(self, kind: int, count: int) -> list[Any]:
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        return np.frombuffer(self.unpack(f"{count * dtype.itemsize}s")[0], dtype).tolist()
