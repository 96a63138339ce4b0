"""Nothing that happens to the cache of machine code stops a kernel or changes it."""

import resource

import numpy as np
import pytest

from tailrace.kernels.cpu import code_cache
from tailrace.kernels.cpu.native import Address, Native, ints_at

EDITED = 0  # stands for a constant in another source file


def run(value=7):
    """What a new kernel writes, and whether its code came from the disk."""

    def write(out: Address) -> None:
        ints_at(out)[0] = value + EDITED

    out, compiled = np.zeros(1, np.int32), Native(write).compiled
    compiled.ctypes(out.ctypes.data)
    return out[0], bool(compiled.cache_hits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_each_variant_is_compiled_once():
    assert [run(1), run(2), run(1), run(2)] == [(1, False), (2, False), (1, True), (2, True)]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-99], lambda data: data[:999] + b"\xff" * 64 + data[1063:]],
    ids=["empty", "cut", "overwritten"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    run()
    [path] = folder.glob("*/*")
    path.write_bytes(damage(path.read_bytes()))
    assert [run(), run()] == [(7, False), (7, True)]


def test_the_file_of_another_kernel_is_not_run(folder):
    run(1), run(2)
    first, second = folder.glob("*/*")
    first.write_bytes(second.read_bytes())
    assert [run(1)[0], run(2)[0]] == [1, 2]


def test_a_full_disk(folder):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        first = run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [path.stat().st_size for path in folder.glob("*/*")] == [100]
    assert [first, run(), run()] == [(7, False), (7, False), (7, True)]


@pytest.mark.parametrize("writable", [True, False])
def test_no_stale_kernel_runs_after_an_edit(folder, monkeypatch, writable):
    if not writable:
        folder.touch()  # not even root can make a folder here
    assert run() == (7, False)
    monkeypatch.setitem(globals(), "EDITED", 1)
    monkeypatch.setattr(code_cache, "BUILD", "edited")
    assert [run(), run()] == [(8, False), (8, writable)]
