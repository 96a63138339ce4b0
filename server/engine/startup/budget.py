"""Divides the device's memory among steps, the draft model and the caches."""

from dataclasses import replace

import torch

from tailrace.kernels.interface import PAGE_SIZE, Attention
from tailrace.models.model import Model
from tailrace.models.packing import is_quantized, weight_bytes
from tailrace.models.spec import ModelSpec
from tailrace.server.engine.startup.resources import free_memory
from tailrace.server.messages import EngineConfig, EngineError
from tailrace.server.scheduler.layout import CacheGroup

CPU_STEP_TOKENS, GPU_STEP_TOKENS, LARGE_GPU_STEP_TOKENS = 512, 2048, 8192
LARGE_GPU_BYTES = 60 << 30
CPU_CACHE_SHARE = 0.5  # of the memory that the weights leave
DRAFT_SHARE = 0.25  # the most of that memory which the draft model may take
GRAPH_BYTES = 1 << 30  # set aside for CUDA graphs, which are captured after the cache is made


def free_bytes(config: EngineConfig, device: torch.device) -> int:
    if device.type != "cuda":
        return free_memory() // config.tensor_parallel_size
    free, total = torch.cuda.mem_get_info(device)
    return int(free - (1 - config.gpu_memory_utilization) * total)


def step_tokens(config: EngineConfig, device: torch.device) -> int:
    if config.max_num_batched_tokens or device.type != "cuda":
        return config.max_num_batched_tokens or CPU_STEP_TOKENS
    _, total = torch.cuda.mem_get_info(device)
    return LARGE_GPU_STEP_TOKENS if total >= LARGE_GPU_BYTES else GPU_STEP_TOKENS


def cache_groups(model: Model) -> list[CacheGroup]:
    groups = []
    for specs in model.cache_groups:
        mixer = model.parameters.mixers[specs[0]]
        kind, window = mixer.cache_kind, mixer.window if isinstance(mixer, Attention) else None
        assert kind != "none"
        groups.append(CacheGroup(PAGE_SIZE, sum(map(model.page_bytes, specs)), kind, window))
    return groups


def speculates(config: EngineConfig, model: Model) -> bool:
    """A recurrent state cannot go back to before a rejected draft."""
    recurrent = any(mixer.cache_kind == "recurrent" for mixer in model.parameters.mixers.values())
    return config.speculation != "off" and not recurrent


def wants_draft(config: EngineConfig, spec: ModelSpec, device: torch.device) -> bool:
    """On a GPU no gain has been measured."""
    plain = not (config.quantization or is_quantized(spec)) and config.tensor_parallel_size == 1
    return config.speculation == "auto" and plain and device.type != "cuda"


def draft_bytes(config: EngineConfig, model: Model) -> int:
    """What the draft model will take, or 0 if there is to be none."""
    device = model.kernels.device
    if not (wants_draft(config, model.spec, device) and speculates(config, model)):
        return 0
    size = weight_bytes(replace(model.spec, encoder=None), model.kernels.dtype, "int8")
    room = free_bytes(config, device) - (config.kv_cache_memory_bytes or 0)
    return size if size <= DRAFT_SHARE * room else 0


def cache_bytes(config: EngineConfig, device: torch.device, draft_bytes: int) -> int:
    free = free_bytes(config, device)
    if (given := config.kv_cache_memory_bytes) is not None:
        if given > free:
            raise EngineError(f"--kv-cache-memory-bytes is {given:,}, but only {free:,} are free.")
        return given
    if device.type == "cuda":
        return free - GRAPH_BYTES * (not config.enforce_eager)
    return int((free - draft_bytes) * CPU_CACHE_SHARE)
