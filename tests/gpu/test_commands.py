"""The two checks that need a process of their own."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu_check import run

ROOT = Path(__file__).parents[2]


def output_of(script, *arguments, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    result = subprocess.run(
        [sys.executable, ROOT / script, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("architecture", ["80", "89", "90"])
def test_every_kernel_compiles_and_fits(architecture):
    compiled = output_of("tests/gpu/compile_check.py", architecture, TRITON_DISABLE_LINE_INFO="1")
    sources = "".join(path.read_text() for path in (ROOT / "kernels/triton").glob("*.py"))
    assert set(re.findall(r"\w+_kernel", compiled)) == set(re.findall(r"def (\w+_kernel)\(", sources))


def test_gpu_check_rehearses_without_the_front_end(tmp_path):
    for name in "fastapi", "pydantic":
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    table = output_of("benchmarks/gpu_check.py", "--rehearse", PYTHONPATH=str(tmp_path))
    assert table.count("| engine, ") == 15 and "past 2^31" in table and "Llama-3.1-8B, transformers" in table


def test_gpu_check_carries_on_past_failing_stages():
    def raises():
        yield "first", "fine", True
        raise RuntimeError("illegal memory access")

    stages = {"raises": raises, "dies": lambda: os._exit(3), "works": lambda: [("last", "fine", True)]}
    assert run(stages, 1, time.monotonic() + 100, "fork") == {
        "raises": [("first", "fine", True), ("stopped by", "RuntimeError: illegal memory access", False)],
        "dies": [("stopped by", "exit status 3", False)],
        "works": [("last", "fine", True)],
    }
