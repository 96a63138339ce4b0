"""The compile check and the GPU check."""

import os
import re
import subprocess
import sys
import time
from importlib import import_module
from itertools import count
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check import run
from tests.gpu.disassembly import register_races

ROOT = Path(__file__).parents[2]


def output_of(script, *arguments, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    result = subprocess.run(
        [sys.executable, ROOT / script, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_kernel_compiles_for_hopper():
    compiled = output_of("tests/gpu/compile_check.py", "90", TRITON_DISABLE_LINE_INFO="1")
    sources = "".join(path.read_text() for path in (ROOT / "kernels/triton").glob("*.py"))
    assert set(re.findall(r"\w+_kernel", compiled)) == set(re.findall(r"def (\w+_kernel)\(", sources))


@pytest.mark.parametrize("architecture", ["80", "89", "100", "120"])
def test_products_compile_and_fit(architecture):
    compiled = output_of("tests/gpu/compile_check.py", architecture, TRITON_DISABLE_LINE_INFO="1")
    assert "attention_kernel chunk_kernel delta_kernel matmul_kernel" in compiled


@pytest.mark.parametrize(("in_flight", "races"), [(0, []), (1, []), (2, ["0x0 LDS.64 R86"])])
def test_an_operand_that_the_next_turn_overwrites_is_a_race(in_flight, races):
    loop = [
        "LDS.64 R86, [R2]",
        "HGMMA.64x16x16.F32.BF16 R24, R84, gdesc[UR4], R24, gsb0",
        "HGMMA.64x16x16.F32.BF16 R24, R88, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {in_flight:#x}",
        "@P5 BRA 0x0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "MOV R88, R24",
        "EXIT",
    ]
    sass = "\n".join(f"/*{16 * index:04x}*/  {line} ;" for index, line in enumerate(loop))
    assert register_races(sass) == races


def test_gpu_check_rehearses_in_order_of_worth_without_the_front_end(tmp_path):
    absent = dict.fromkeys(["fastapi", "pydantic", "mistral_common"])  # the last would import pydantic
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({absent})")
    saved = tmp_path / "rows.md"
    table = output_of("benchmarks/gpu_check.py", "--rehearse", "--output", saved, PYTHONPATH=str(tmp_path))
    assert table == saved.read_text() and table.count("| engine, ") == 18
    marks = "engine, qwen3", "8B, tailrace", "host works", "1B, tailrace", "of cuDNN", "same bits", "MiniLM"
    assert sorted(marks, key=table.index) == list(marks)


def test_gpu_check_gives_each_row_as_it_comes_and_carries_on_past_failing_stages(tmp_path):
    def raises():
        yield "first", "fine", True
        while not (tmp_path / "seen").exists():
            time.sleep(0.01)
        raise RuntimeError("illegal memory access")

    stages = {"raises": raises, "dies": lambda: os._exit(3), "works": lambda: [("last", "fine", True)]}
    rows = run(stages, 1, time.monotonic() + 100, "fork")
    assert next(rows) == ("raises", ("first", "fine", True))
    (tmp_path / "seen").touch()
    assert list(rows) == [
        ("raises", ("stopped by", "RuntimeError: illegal memory access", False)),
        ("dies", ("stopped by", "exit status 3", False)),
        ("works", ("last", "fine", True)),
    ]


@pytest.fixture
def stages(monkeypatch):
    for folder in "benchmarks", "tests", "tests/kernels":
        monkeypatch.syspath_prepend(ROOT / folder)
    return import_module


@pytest.mark.skipif(torch.cuda.is_available(), reason="rehearses in the interpreter")
def test_gpu_check_keeps_our_timings_if_cudnn_fails(stages, monkeypatch):
    def refuse(*args):
        raise RuntimeError("No available kernel.")

    monkeypatch.setattr(stages("gpu_speed"), "time_cudnn", refuse)
    results = " ".join(result for _, result, _ in stages("gpu_speed").against_ceilings(rehearse=True))
    assert re.search(r"of copy.*TFLOP/s cuDNN failed: No available kernel", results)


def test_gpu_check_sees_bits_that_change(stages, kernels):
    flips = count()

    def case(kernels):
        return torch.randn(2, 4) + next(flips) * 1e-6

    assert [ok for *_, ok in stages("gpu_accuracy").judge("noise", kernels, {"racy": case})] == [True, False]
