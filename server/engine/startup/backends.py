"""Chooses the device, the kernels and their precision."""

import os

import torch

from tailrace.kernels.interface import Kernels
from tailrace.server.engine.startup.resources import usable_cores
from tailrace.server.messages import EngineConfig, EngineError


def backend_name(config: EngineConfig) -> str:
    if config.backend != "auto":
        return config.backend
    return "triton" if torch.cuda.is_available() else "cpu"


def open_device(config: EngineConfig, rank: int) -> torch.device:
    if config.backend == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if config.tensor_parallel_size > (count := torch.cuda.device_count()):
        raise EngineError(
            f"--tensor-parallel-size is {config.tensor_parallel_size}, but there are {count} GPUs."
        )
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def open_kernels(config: EngineConfig, device: torch.device, stored: torch.dtype) -> Kernels:
    """Each back end is imported only if chosen, since its compiler takes a while to load."""
    dtype = stored if config.dtype == "auto" else getattr(torch, config.dtype)
    cache_dtype = None if config.kv_cache_dtype == "auto" else getattr(torch, config.kv_cache_dtype)
    threads = max(usable_cores() // config.tensor_parallel_size, 1)
    torch.set_num_threads(threads)
    name = backend_name(config)
    if name == "cpu":
        from tailrace.kernels.cpu import CpuKernels

        return CpuKernels(device, dtype, cache_dtype, threads)
    if name == "reference":
        from tailrace.kernels.reference import ReferenceKernels

        return ReferenceKernels(device, dtype, cache_dtype)
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        if config.dtype == "auto" and dtype == torch.bfloat16:
            dtype = torch.float32  # the interpreter has no bfloat16
    from tailrace.kernels.triton import TritonKernels

    try:
        return TritonKernels(device, dtype, cache_dtype)
    except ValueError as error:
        raise EngineError(str(error)) from error
