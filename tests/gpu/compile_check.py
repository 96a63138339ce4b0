"""Compiles what the engine launches for a GPU, without one. Exits with the faults it finds.

Tensors are on torch's meta device. They have no values, so an operation that waited for one would fail here.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import get_args

sys.path.extend(
    str(Path(__file__).parents[2] / folder) for folder in ("", "benchmarks", "tests", "tests/kernels")
)

import checkpoints
import torch
import triton
from disassembly import register_races
from gpu_accuracy import ENCODERS, MODELS
from operands import PACKED_TYPES
from triton.backends.compiler import GPUTarget

from tailrace.kernels.interface import IDENTITY, Attention, Experts, Linear, Pooling
from tailrace.kernels.interface.lora import LowRank
from tailrace.kernels.triton import TritonKernels
from tailrace.kernels.triton.gpu import Gpu
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.loader import load_model
from tailrace.server.engine.executor import Executor
from tailrace.server.engine.startup import self_check, warm_up
from tailrace.server.engine.startup.budget import cache_groups
from tailrace.server.scheduler.layout import Layout

# The multiprocessors and shared memory of an A100, an RTX 4090, an H100, a B200 and an RTX 5090.
CARDS = {80: (108, 166_912), 89: (128, 101_376), 90: (132, 232_448), 100: (148, 232_448), 120: (170, 101_376)}
META = torch.device("meta")
# The kernels with products, whose code differs most from card to card.
PRODUCTS = "attention_kernel", "matmul_kernel", "chunk_kernel", "delta_kernel"
DECODE_REGISTERS = 200  # of 255, for heads of up to 128 at 16 bits, except on Hopper


def outline(value):
    """All but sizes."""
    return value if isinstance(value, str | bool | None) else getattr(value, "dtype", "a number")


def dump(variant, option):
    with NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(variant.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@dataclass(frozen=True)
class Compiler(Gpu):
    """Stands in for both the card and Triton's driver."""

    architecture: int = 0
    skipped: tuple = ()
    variants: dict = field(default_factory=dict)
    failures: list = field(default_factory=list)
    outlines: set = field(default_factory=set)

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def launch(self, kernel, grid, *args, **options):
        """A kernel without products gets only the first size of each outline, and on Hopper alone."""
        name = kernel.fn.__name__
        key = name, *map(outline, [*args, *options.values()])
        if name in self.skipped or (name not in PRODUCTS and (self.generation != 9 or key in self.outlines)):
            return
        self.outlines.add(key)

        def compile_only(*args, **options):
            try:
                variant = kernel.warmup(*args, grid=grid, **options)
                self.variants[variant.hash] = variant, options
            except RuntimeError as error:
                self.failures.append(f"sm_{self.architecture} {name} {options}: does not compile ({error})")

        super().launch({grid: compile_only}, grid, *args, **options)

    def kernels(self, dtype):
        kernels = TritonKernels(META, dtype)
        kernels.gpu = self
        return kernels

    def faults(self):
        yield from self.failures
        for variant, options in self.variants.values():
            for fault in self.faults_of(variant, options):
                yield f"sm_{self.architecture} {variant.name} {options}: {fault}"

    def faults_of(self, variant, options):
        ptx = variant.asm["ptx"]
        if variant.metadata.shared > self.shared_bytes:
            yield f"needs {variant.metadata.shared} bytes of shared memory"
        if variant.name in ("attention_kernel", "matmul_kernel"):
            hopper = self.generation == 9 and options.get("SLOTS", 64) >= 64
            if not re.search(r"wgmma\.mma_async" if hopper else r"mma\.sync|tcgen05\.mma", ptx):
                yield "does not use the matrix units"
        first = re.search(r"griddepcontrol\.wait|(ld|st|atom|cp\.async\.c.)\.\S*global", ptx)
        if options["launch_pdl"] and first[0] != "griddepcontrol.wait":
            yield "touches memory before the previous kernel has finished"
        if "wgmma" in ptx and (races := register_races(dump(variant, "-sass"))):
            yield f"overwrites the operand of a product in flight, at {races[0]}"
        if variant.name == "delta_kernel" and "tcgen05" in ptx:
            yield "keeps its recurrence in tensor memory"
        decodes = variant.name == "attention_kernel" and options["SHORT"] and options["SIZE"] <= 128
        if decodes and self.generation != 9 and "tf32" not in ptx:
            registers = int(re.search(r"REG:(\d+)", dump(variant, "-res-usage"))[1])
            if registers > DECODE_REGISTERS:
                yield f"takes {registers} registers"


def load_dummy(kernels, family):
    with TemporaryDirectory() as folder:
        checkpoints.tiny_config(family, **(MODELS | ENCODERS)[family]).save_pretrained(folder)
        return load_model(Checkpoint(folder, dummy=True), kernels, 512)


def run_model(compiler, family, dtype=torch.bfloat16):
    """A prompt launches all that decoding does. Tiny matrices would tell nothing about the matmul."""
    model = load_dummy(replace(compiler, skipped=("matmul_kernel",)).kernels(dtype), family)
    groups = cache_groups(model)
    layout = Layout(groups, [0] * len(groups), max_model_len=512, max_sequences=256, step_tokens=1024)
    warm_up.warm_up(Executor(model, model.new_caches([1] * len(groups)), layout, staged=True), 64, 32)


def multiply(kernels, storage, counts, experts=1):
    """Llama 8B's inputs, since the length of the loop decides how it is pipelined."""
    linear = self_check.pack_noise(kernels, Linear(4096, 128, IDENTITY), storage, experts)
    down = self_check.pack_noise(kernels, Linear(128, 128, IDENTITY), None, experts)
    for rows in counts:
        x = self_check.noise(kernels, rows * experts, 4096)
        if experts == 1:
            kernels.linear(x, linear)
        else:
            kernels.experts(x, x[:, :experts].float(), Experts(linear, down, experts, top_k=1))
    return linear


def compile_sample(compiler):
    """Each kernel, and the tiles that need the most shared memory."""
    kernels = compiler.kernels(torch.bfloat16)
    run_model(compiler, "qwen3_5_moe")
    self_check.try_sampling(262_144, kernels)
    self_check.try_pooling("mean", 384, 40, kernels)
    table = multiply(kernels, PACKED_TYPES["MXFP4"], counts=[136])
    ids = torch.zeros(3, dtype=torch.int32, device=META)
    lora = kernels.pack_lora([LowRank(torch.zeros(16, 4096), torch.zeros(128, 16))], gated=False)
    kernels.lora_linear(kernels.embed(table, ids), table, lora, ids, None)
    self_check.try_mixer(Attention(8, 2, 128, 128**-0.5), 40, kernels)


def compile_models(compiler):
    kernels = compiler.kernels(torch.bfloat16)
    compile_sample(compiler)
    for family in "gemma4", "gpt_oss", "opt", "flan_t5":
        run_model(compiler, family)
    run_model(compiler, "qwen3_5_moe", torch.float32)
    for layer in load_dummy(kernels, "modernbert").parameters.mixers.values():
        self_check.try_texts(layer, 40, kernels)
    for pooling in get_args(Pooling):
        self_check.try_pooling(pooling, 384, 40, kernels)


def compile_heads(compiler):
    """The models have the other sizes. Float16 takes the tiles of bfloat16."""
    for dtype, sizes in (torch.bfloat16, [32]), (torch.float16, [128]), (torch.float32, [64, 512]):
        for size in sizes:
            self_check.try_mixer(Attention(8, 2, size, size**-0.5), 40, compiler.kernels(dtype))


def compile_weights(compiler):
    """Hopper's race may be in any tile. Elsewhere a scheme gets the tallest, which needs the most memory."""
    kernels, tiles = compiler.kernels(torch.bfloat16), self_check.TILE_ROWS["cuda"]
    for storage in "int8", "int4", *PACKED_TYPES.values():
        multiply(kernels, storage, tiles if compiler.generation == 9 else tiles[-1:])
    for storage in None, PACKED_TYPES["MXFP4"]:
        multiply(kernels, storage, tiles, experts=4)
    for dtype in torch.float16, torch.float32:
        multiply(compiler.kernels(dtype), PACKED_TYPES["Q4_K"], tiles[-1:])


PARTS = {"models": compile_models, "heads": compile_heads, "weights": compile_weights}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, choices=CARDS)
    parser.add_argument("--all", nargs="*", choices=PARTS, help="every variant, or those of these parts")
    arguments = parser.parse_args()
    architecture = arguments.architecture
    compiler = Compiler(architecture // 10, *CARDS[architecture], architecture=architecture)
    triton.runtime.driver.set_active(compiler)
    if arguments.all is None:
        compile_sample(compiler)
    else:
        for part in arguments.all or PARTS:
            PARTS[part](compiler)
    names = Counter(variant.name for variant, _ in compiler.variants.values())
    print(f"Triton {triton.__version__}, sm_{architecture}: {names.total()} variants of", *sorted(names))
    sys.exit("\n".join(compiler.faults()) or None)


if __name__ == "__main__":
    main()
