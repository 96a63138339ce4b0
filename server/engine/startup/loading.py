"""From a config to a loaded model."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from tailrace.models.checkpoint import Checkpoint
from tailrace.models.loader import load_model
from tailrace.models.lora import read_adapters, with_adapters
from tailrace.models.model import Model
from tailrace.models.packing import is_quantized
from tailrace.models.spec import ModelSpec, PoolingSpec
from tailrace.server.engine.processes.ranks import Ranks
from tailrace.server.engine.startup.backends import backend_name, open_device, open_kernels
from tailrace.server.engine.startup.budget import free_bytes
from tailrace.server.messages import EngineConfig, EngineError, Progress


class LoadedModel(NamedTuple):
    config: EngineConfig
    checkpoint: Checkpoint
    model: Model
    max_model_len: int  # before memory has its say

    @property
    def description(self) -> str:
        config, kernels = self.config, self.model.kernels
        place = torch.cuda.get_device_name(kernels.device) if kernels.device.type == "cuda" else "CPU"
        ranks = f" x{config.tensor_parallel_size}" if config.tensor_parallel_size > 1 else ""
        floats = str(kernels.dtype).removeprefix("torch.")
        precision = "quantized weights" if is_quantized(self.model.spec) else config.quantization or floats
        return f"{place}{ranks}, {backend_name(config)} kernels, {precision}"


def load(
    config: EngineConfig,
    report: Callable[[Progress], object] = lambda progress: None,
    ranks: Ranks | None = None,
) -> LoadedModel:
    """Every rank does the same, in the same order."""
    ranks = ranks or Ranks()
    if ranks.size != config.tensor_parallel_size:
        raise EngineError("Tensor parallelism needs the engine in a process of its own.")
    report(Progress("Loading weights", 0.0))
    checkpoint = Checkpoint(config.model, config.load_format == "dummy", config.hf_overrides)
    if ranks.size > 1 and isinstance(checkpoint.spec.head, PoolingSpec):
        raise EngineError(
            "An embedder or classifier runs on one device: use replicas, not tensor parallelism."
        )
    length = context_length(config, checkpoint.spec)
    adapters = read_adapters(config.adapters, checkpoint)
    device = open_device(config, ranks.rank)
    kernels = open_kernels(with_attention_precision(config, checkpoint), device, checkpoint.dtype)
    free = free_bytes(config, device)  # before any rank loads: they wait for each other to join
    model = load_model(
        checkpoint,
        kernels,
        length,
        config.quantization,
        lambda fraction: report(Progress("Loading weights", fraction)),
        ranks.join(device),
        free,
    )
    model = with_adapters(model, adapters)
    if backend_name(config) == "triton":
        from tailrace.server.engine.startup.self_check import check_kernels

        check_kernels(kernels, model, config.quantization)
    kernels.finish_loading()
    return LoadedModel(config, checkpoint, model, length)


def with_attention_precision(config: EngineConfig, checkpoint: Checkpoint) -> EngineConfig:
    """Encoders come in float32. Once quantized, they would spend a quarter of their time attending in it."""
    encodes = checkpoint.spec.encoder or isinstance(checkpoint.spec.head, PoolingSpec)
    unchosen = config.dtype == config.kv_cache_dtype == "auto" and backend_name(config) == "cpu"
    if config.quantization and encodes and unchosen and checkpoint.dtype == torch.float32:
        return replace(config, kv_cache_dtype="bfloat16")
    return config


def context_length(config: EngineConfig, spec: ModelSpec) -> int:
    length = config.max_model_len or min(spec.trained_length or spec.max_positions, spec.max_positions)
    if length > spec.max_positions:
        raise EngineError(
            f"--max-model-len is {length:,}, but the model has {spec.max_positions:,} positions."
        )
    return length
