"""Chooses the device, the kernels and their precision."""

import os
from pathlib import Path

import torch

from tailrace.kernels.interface import Kernels
from tailrace.server.engine.startup.resources import usable_cores
from tailrace.server.messages import EngineConfig, EngineError

OLDEST_GENERATION = 8  # older cards lack bfloat16 and the shared memory for our tiles
DEVICE_FILES = Path("/dev")


def backend_name(config: EngineConfig) -> str:
    if config.backend != "auto":
        return config.backend
    return "triton" if torch.cuda.is_available() else "cpu"


def refuse_unusable_card() -> None:
    """torch reports a card whose driver is too old, or does not match its library, as no card at all."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not torch.backends.cuda.is_built()
    if not hidden and (torch.cuda.device_count() or any(DEVICE_FILES.glob("nvidia[0-9]*"))):
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause = str(error).splitlines()[0].split(". Please")[0].rstrip(".")
            raise EngineError(
                f"This machine has a GPU that torch {torch.__version__} cannot use ({cause}); "
                "install a driver and a torch that match, or pass --backend cpu."
            ) from error


def open_device(config: EngineConfig, rank: int) -> torch.device:
    if config.backend == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        refuse_unusable_card()
        return torch.device("cpu")
    if config.tensor_parallel_size > (count := torch.cuda.device_count()):
        raise EngineError(
            f"--tensor-parallel-size is {config.tensor_parallel_size}, but there are {count} GPUs."
        )
    major, minor = torch.cuda.get_device_capability(rank)
    if config.backend != "reference" and major < OLDEST_GENERATION:
        raise EngineError(
            f"The {torch.cuda.get_device_name(rank)} has compute capability {major}.{minor}, and the GPU "
            f"kernels need {OLDEST_GENERATION}.0 or later; pass --backend cpu to serve without it."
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
