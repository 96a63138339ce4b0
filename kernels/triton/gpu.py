"""What launches depend on, and the only code that needs a real GPU.

Kernels here share two rules. Whatever changes from step to step, be it a count or the address of an index
tensor, is in `do_not_specialize`, so that nothing compiles after warm-up. And each kernel begins by awaiting
the one before it, so that its own launch can overlap that one's work.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Gpu:
    generation: int  # the major compute capability; Hopper is 9
    multiprocessors: int
    shared_bytes: int  # the most that one program may use
    tile_elements: int = 1024  # per program of a pointwise kernel

    def launch(self, kernel: triton.JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        dependent = self.generation >= 9
        kernel[grid](*args, DEPENDENT=dependent, launch_pdl=dependent, enable_fp_fusion=True, **options)

    def runs_per_program(self, width: int) -> int:
        return max(self.tile_elements // triton.next_power_of_2(width), 1)


# The interpreter's time goes by the number of programs, so it gets few and large ones.
INTERPRETER = Gpu(generation=8, multiprocessors=2, shared_bytes=166_912, tile_elements=8192)


@triton.jit
def await_inputs() -> None:
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Float32 operands would default to TF32's 11 bits. Three TF32 products keep about 22."""
    return tl.dot(a, b, total, input_precision="tf32x3")


def open_gpu(device: torch.device) -> Gpu:
    if device.index is not None:
        torch.cuda.set_device(device)  # Triton launches on the current device
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    card: Any = torch.cuda.get_device_properties(device)
    return Gpu(card.major, card.multi_processor_count, card.shared_memory_per_block_optin)


def unrounded_product(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T


@cache
def capture_context() -> tuple[torch.cuda.Stream, Any]:
    """Graphs never run at the same time, so they all share one pool of memory."""
    return torch.cuda.Stream(), torch.cuda.graph_pool_handle()


def capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Runs `step` once, which compiles its kernels, and returns its replay as a CUDA graph."""
    stream, pool = capture_context()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        result = step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        result.copy_(step())  # out of the pool, where another graph could overwrite it

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
