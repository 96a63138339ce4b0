"""What a model will take, worked out from its files without loading it."""

from dataclasses import replace
from math import ceil

import torch

from tailrace.kernels.interface import PAGE_SIZE
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.errors import CheckpointError
from tailrace.models.lora import read_adapters
from tailrace.models.packing import weight_bytes
from tailrace.models.spec import AttentionSpec, DeltaNetSpec, ModelSpec, PoolingSpec, find
from tailrace.models.weights import Projection
from tailrace.server.engine.executor import LOGIT_ROWS
from tailrace.server.engine.startup import budget
from tailrace.server.engine.startup.backends import open_device
from tailrace.server.engine.startup.loading import context_length
from tailrace.server.messages import EngineConfig, EngineError, Needs

PROCESS_BYTES = {"cpu": 450 << 20, "cuda": budget.GRAPH_BYTES + (1 << 30)}  # libraries, code and tokenizers
LIVE_ACTIVATIONS = 4  # of the widest projection's size
LEAST_CONTEXT = 4096
HEAD_PADDING = 32
STATES = 8  # of a recurrent layer, at the least


def survey(config: EngineConfig) -> Needs:
    try:
        checkpoint = Checkpoint(config.model, config.load_format == "dummy", config.hf_overrides)
        adapters = read_adapters(config.adapters, checkpoint)
    except CheckpointError as error:
        raise EngineError(f"{config.model}: {error}") from error
    spec, device, ranks = checkpoint.spec, open_device(config, 0), config.tensor_parallel_size
    dtype = checkpoint.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    cache_dtype = dtype if config.kv_cache_dtype == "auto" else getattr(torch, config.kv_cache_dtype)
    # One flag may serve models of different lengths.
    asked = config.max_model_len and min(config.max_model_len, spec.max_positions)
    length = context_length(replace(config, max_model_len=asked), spec)
    step_tokens = budget.step_tokens(config, device)
    pooling = spec.head if isinstance(spec.head, PoolingSpec) else None

    rows = max(step_tokens, length) if pooling or spec.encoder else step_tokens
    per_rank = PROCESS_BYTES[device.type] + step_bytes(spec, rows, max(LOGIT_ROWS, config.max_num_seqs))
    weights = weight_bytes(spec, dtype, config.quantization)
    weights += 2 * sum(adapter.nbytes for adapter in adapters)  # as they are read, and as they are packed
    drafts = not pooling and budget.wants_draft(config, spec, device)

    def cache(tokens: int) -> int:
        return 0 if pooling else cache_bytes(spec, cache_dtype, tokens, step_tokens)

    return Needs(
        task=pooling.task if pooling else "generate",
        max_model_len=length,
        device=device.type,
        free_bytes=budget.free_bytes(replace(config, tensor_parallel_size=1), device),
        fixed_bytes=weights // ranks + per_rank if device.type == "cuda" else weights + ranks * per_rank,
        draft_bytes=weight_bytes(replace(spec, encoder=None), dtype, "int8") if drafts else 0,
        least_cache_bytes=cache(asked or min(length, LEAST_CONTEXT)),
        context_bytes=cache(length),
    )


def step_bytes(spec: ModelSpec, rows: int, logit_rows: int) -> int:
    """Activations and logits, which are float32."""
    layers = find(spec.stack.layers, Projection)
    widest = max(sum(band.shape[0] for band in part.matrices[0].bands) for part in layers)
    logits = 0 if isinstance(spec.head, PoolingSpec) else 2 * logit_rows * spec.vocab_size
    return 4 * (LIVE_ACTIVATIONS * rows * widest + logits)


def cache_bytes(spec: ModelSpec, dtype: torch.dtype, tokens: int, step_tokens: int) -> int:
    """No less than any back end needs for one sequence."""
    size = 0
    for attention in find(spec.stack, AttentionSpec):
        held = min(tokens, attention.window + step_tokens) if attention.window else tokens
        head_size = ceil(attention.head_size / HEAD_PADDING) * HEAD_PADDING
        if attention.borrows_from is None:
            size += (held + 2 * PAGE_SIZE) * 2 * attention.kv_heads * head_size * dtype.itemsize
    for layer in find(spec.stack, DeltaNetSpec):
        size += STATES * 4 * layer.value_heads * layer.key_size * layer.value_size
    return size
