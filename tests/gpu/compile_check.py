"""Compiles what the engine launches for a GPU, without one. Exits with the faults it finds.

Tensors are on torch's meta device. They have no values, so an operation that waited for one would fail here.
"""

import argparse
import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.extend(str(Path(__file__).parents[2] / folder) for folder in ("", "benchmarks", "tests"))

import checkpoints
import torch
import triton
from gpu_accuracy import HEAD_SIZES, MODELS
from triton.backends.compiler import GPUTarget

from tailrace.kernels.interface import IDENTITY, Attention, Linear
from tailrace.kernels.triton import TritonKernels
from tailrace.kernels.triton.gpu import Gpu
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.loader import load_model
from tailrace.server.engine.executor import Executor
from tailrace.server.engine.startup import self_check, warm_up
from tailrace.server.engine.startup.budget import cache_groups
from tailrace.server.scheduler.layout import Layout

# The multiprocessors and shared memory of an A100, an RTX 4090 and an H100.
CARDS = {80: (108, 166_912), 89: (128, 101_376), 90: (132, 232_448)}
META = torch.device("meta")


@dataclass(frozen=True)
class Compiler(Gpu):
    """Stands in for both the card and Triton's driver."""

    architecture: int = 0
    variants: dict = field(default_factory=dict)

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def launch(self, kernel, grid, *args, **options):
        def compile_only(*args, **options):
            variant = kernel.warmup(*args, grid=grid, **options)
            self.variants[variant.hash] = variant, options

        super().launch({grid: compile_only}, grid, *args, **options)

    def kernels(self, dtype):
        kernels = TritonKernels(META, dtype)
        kernels.gpu = self
        return kernels

    def faults(self):
        for variant, options in self.variants.values():
            ptx, where = variant.asm["ptx"], f"sm_{self.architecture} {variant.name} {options}"
            if variant.metadata.shared > self.shared_bytes:
                yield f"{where}: needs {variant.metadata.shared} bytes of shared memory"
            if variant.name in ("attention_kernel", "matmul_kernel"):
                hopper = self.generation == 9 and options.get("SLOTS", 64) >= 64
                if not re.search(r"wgmma\.mma_async" if hopper else r"mma\.sync", ptx):
                    yield f"{where}: does not use the matrix units"
            first = re.search(r"griddepcontrol\.wait|(ld|st|atom|cp\.async\.c.)\.\S*global", ptx)
            if options["launch_pdl"] and first[0] != "griddepcontrol.wait":
                yield f"{where}: touches memory before the previous kernel has finished"


def warm_up_model(kernels, family, quantization=None):
    with TemporaryDirectory() as folder:
        checkpoints.tiny_config(family, **MODELS[family]).save_pretrained(folder)
        model = load_model(Checkpoint(folder, dummy=True), kernels, 1024, quantization)
    groups = cache_groups(model)
    layout = Layout(groups, [0] * len(groups), max_model_len=1024, max_sequences=256, step_tokens=1024)
    warm_up.warm_up_every_size(Executor(model, model.new_caches([1] * len(groups)), layout, staged=True))


def compile_all(compiler, everything):
    kernels = compiler.kernels(torch.bfloat16)
    for family in MODELS if everything else ("gpt_oss", "qwen3_5_moe"):
        warm_up_model(kernels, family)
    self_check.try_sampling(262_144, kernels)
    for dtype in (torch.bfloat16, torch.float16, torch.float32) if everything else (torch.bfloat16,):
        kernels = compiler.kernels(dtype)
        for storage in "int8", "int4", "mxfp4":
            for rows in (40, 300) if everything else (300,):
                self_check.try_linear(Linear(4096, 4096, IDENTITY), storage, rows, kernels)
        for size in HEAD_SIZES if everything else (128, 512):
            self_check.try_mixer(Attention(8, 2, size, size**-0.5), 40, kernels)
    if everything:
        warm_up_model(compiler.kernels(torch.float32), "qwen3_5_moe", "int8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, choices=CARDS)
    parser.add_argument("--all", action="store_true", help="every model group, head size and type")
    arguments = parser.parse_args()
    architecture = arguments.architecture
    compiler = Compiler(architecture // 10, *CARDS[architecture], architecture=architecture)
    triton.runtime.driver.set_active(compiler)
    compile_all(compiler, arguments.all)
    names = Counter(variant.name for variant, _ in compiler.variants.values())
    print(f"Triton {triton.__version__}, sm_{architecture}: {names.total()} variants of", *sorted(names))
    sys.exit("\n".join(compiler.faults()) or None)


if __name__ == "__main__":
    main()
