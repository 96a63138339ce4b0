"""Keeps machine code on disk. Whatever becomes of the files, the worst outcome is to compile again.

Numba's own cache fails on a damaged file or a full disk, and notices edits only to a function's own file.
"""

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

CHECKSUM_BYTES = sha256().digest_size


def build_digest() -> str:
    """Of all that the code of any function depends on."""
    package = Path(__file__).parent
    sources = [*sorted(package.rglob("*.py")), *sorted(package.with_name("interface").rglob("*.py"))]
    tools = sys.version, numba.__version__, llvmlite.__version__
    cpu = cpu_target.target_context.codegen().magic_tuple()
    return sha256(repr((tools, cpu)).encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]


BUILD = build_digest()  # now, since an upgrade may replace the sources under a running server


class CodeCache(NullCache):
    """One file for each function, which begins with a checksum of its place and its contents."""

    def __init__(self, function: Callable[..., None]):
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        identity = function.__module__, function.__qualname__, function.__code__.co_firstlineno, closure
        self.name = f"{BUILD}/{function.__name__}-{sha256(dumps(identity)).hexdigest()[:16]}"
        self.path = Path(
            os.environ.get("NUMBA_CACHE_DIR") or os.path.expanduser("~/.cache/tailrace"), self.name
        )

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        checksum, code = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
        if checksum != self._checksum(code):
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, compiled: CompileResult) -> None:
        """The checksum also covers for a write that is cut short, or that races with another process."""
        if compiled.library.has_dynamic_globals:  # addresses that hold in this process alone
            return
        code = dumps(compiled._reduce())
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(self._checksum(code) + code)

    def _checksum(self, code: bytes) -> bytes:
        return sha256(self.name.encode() + code).digest()
