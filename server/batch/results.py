"""The results file, which a later run continues.

Format version 1 has the members id, custom_id, response and error. Version 2 adds model_digest to answers.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pydantic_core import from_json, to_json

from tailrace.server.batch.requests import Result
from tailrace.server.messages import EngineConfig
from tailrace.server.text.request import RequestError

RESULT_START = b'{"id":"batch_req_'
BOM = b"\xef\xbb\xbf"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")
SAMPLES, SAMPLE_BYTES = 256, 1024  # of each file of weights


def model_digest(config: EngineConfig) -> str:
    """Follows a model when it moves, and changes when it is retrained or quantized. Reads little of it."""
    model = Path(config.model)
    files = [model] if model.is_file() else [one for one in model.iterdir() if one.suffix in WEIGHT_SUFFIXES]
    digest = hashlib.sha256(to_json([config.quantization, config.load_format == "dummy"]))
    adapters = [
        one for _, folder in sorted(config.adapters) for one in sorted(Path(folder).glob("adapter_*.*"))
    ]
    for path in sorted(files) + adapters:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    return digest.hexdigest()[:16]


def may_be_same_model(earlier: str, name: str) -> bool:
    """Version 1 has only the name that was typed, and a folder has many spellings, and may have moved."""
    old, new = Path(earlier).expanduser(), Path(name).expanduser()
    if old.exists() and new.exists():
        return old.samefile(new)
    return earlier == name or (new.exists() and old.name == new.resolve().name)


class Results:
    def __init__(self, path: Path, file: BinaryIO):
        self.path, self._file = path, file
        self.answered: set[str] = set()
        self._failed: dict[str, int] = {}  # the number of the line that says so
        self._models: set[tuple[str, str | None]] = set()  # names and digests
        file.seek(0)
        for number, line in enumerate(file, 1):
            if text := line.removeprefix(BOM).strip():
                self._read(number, text, line)

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["Results"]:
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RequestError(f"Another run is writing {path}.") from None
            results = cls(path, file)
            try:
                yield results
            finally:
                results._drop_mended_failures()

    def check_model(self, name: str, digest: str) -> None:
        for earlier, earlier_digest in self._models:
            if not (earlier_digest == digest if earlier_digest else may_be_same_model(earlier, name)):
                raise RequestError(
                    f"{self.path} holds the answers of another model, or other weights ({earlier}). "
                    "Choose another output file, or keep them with --mix-models."
                )

    def add(self, result: Result) -> None:
        """A line that fails again keeps its one result."""
        if not (result.error and result.id in self._failed):
            self._write(result.text + b"\n")
        if not result.error:
            self.answered.add(result.id)

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()

    def _read(self, number: int, text: bytes, line: bytes) -> None:
        foreign = RequestError(
            f"Line {number} of {self.path} is not a batch result; choose another output file."
        )
        if not RESULT_START.startswith(text[: len(RESULT_START)]):
            raise foreign
        try:
            result = from_json(text)
            if result["error"]:
                self._failed[result["id"]] = number
            else:
                self.answered.add(result["id"])
                self._models.add((result["response"]["body"].get("model", ""), result.get("model_digest")))
        except (ValueError, LookupError, TypeError):
            if line.endswith(b"\n"):
                raise foreign from None
            self._file.truncate(self._file.tell() - len(line))  # an interruption cut it short
        else:
            if not line.endswith(b"\n"):
                self._write(b"\n")

    def _drop_mended_failures(self) -> None:
        """Leaves one result for each request, by replacing the file in one step."""
        mended = {number for line_id, number in self._failed.items() if line_id in self.answered}
        if not mended:
            return
        target = self.path.resolve()
        fresh = target.with_name(f"{target.name}.{os.getpid()}.tmp")
        self._file.seek(0)
        with fresh.open("xb") as file:
            shutil.copymode(target, fresh)
            file.writelines(line for number, line in enumerate(self._file, 1) if number not in mended)
            file.flush()
            os.fsync(file.fileno())
        fresh.replace(target)
