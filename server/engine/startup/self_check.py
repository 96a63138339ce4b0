"""Checks the chosen kernels against the reference, on the model's own shapes and on the actual device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.interface import (
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    DeltaNet,
    Experts,
    Kernels,
    Linear,
    Matrix,
    Mxfp4,
    Norm,
    Quantization,
    SamplingBatch,
)
from tailrace.kernels.interface.quantize import MXFP4_GROUP
from tailrace.kernels.reference import ReferenceKernels
from tailrace.models.model import Model
from tailrace.server.engine.inputs import Inputs, Span
from tailrace.server.messages import EngineError
from tailrace.server.scheduler.layout import CacheGroup, Layout

Trial = Callable[[Kernels], Tensor]
Storage = Quantization | Literal["mxfp4"] | None

# Of a row's size. Several roundings of the type stay below this, and a wrong index or mask does not.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
MOST_WEIGHTS = 2**24  # a larger matrix is tried with fewer outputs, since memory may be short
EXPERT_WIDTH = 128
# A GPU gets enough tokens to split keys and share prefixes. The interpreter is too slow for that.
CONTEXT = {"cpu": 12, "cuda": 300}


def ragged_batch(
    spans: list[range], tables: list[list[int]], device: torch.device, padding: int = 1
) -> Batch:
    """Each span is a sequence's positions in the step."""
    rows, count, pages = sum(map(len, spans)) + padding, len(spans) + padding, max(map(len, tables))
    inputs = Inputs(
        Layout([CacheGroup(PAGE_SIZE, page_bytes=0)], [0], pages * PAGE_SIZE, count, rows), device, True
    )
    pairs = zip(spans, tables, strict=True)
    inputs.fill([Span([0] * len(span), span.start, 0, np.array([table])) for span, table in pairs])
    return inputs.batch(rows, count, inputs.longest_query)


def noise(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape, device=kernels.device).to(kernels.dtype)


def try_mixer(layer: Attention | DeltaNet, context: int, kernels: Kernels, first_page: int = 1) -> Tensor:
    """Two prompts, then a token beside a run of drafts, on a cache full of NaN."""
    pages = list(range(first_page, first_page + 2 * (context // PAGE_SIZE + 2)))
    tables, start = [pages[::2], pages[1::2]], 0
    if isinstance(layer, Attention):
        cache = kernels.new_cache(layer, pages[-1] + 1)
        width, shared = (layer.heads + 2 * layer.kv_heads) * layer.head_size, context // PAGE_SIZE
        tables[1][:shared], start = tables[0][:shared], shared * PAGE_SIZE
    else:
        cache = kernels.new_state(layer, pages[-1] + 1)
        width = layer.convolution.shape[1] + 2 * layer.value_heads
    cache[0] = cache[first_page:] = torch.nan
    results = []
    end = context + 1
    for spans in [range(context), range(start, end)], [range(context, end), range(end, end + 5)]:
        batch = ragged_batch(spans, tables, kernels.device)
        x = noise(kernels, len(batch.tokens), width)
        if isinstance(layer, DeltaNet):
            results.append(kernels.delta_net(x, replace(layer, group=0), cache, batch))
        else:
            tamed = tame(layer, end + 5, kernels)
            x[:, : layer.heads * layer.head_size] /= layer.scale * layer.head_size**0.5
            results.append(kernels.attention(x, tamed, cache, batch))
    return torch.cat([result[:-1] for result in results])


def tame(layer: Attention, positions: int, kernels: Kernels) -> Attention:
    """Trained norms can turn noise into scores so large that rounding decides which key wins."""

    def gentle(norm: Norm | None, size: float = 1.0) -> Norm | None:
        return norm and replace(norm, weight=(1 + 0.2 * torch.randn_like(norm.weight)) * size)

    rotary = layer.rotary
    return replace(
        layer,
        group=0,
        stores=True,
        rotary=None
        if rotary is None
        else rotary[torch.arange(positions, device=kernels.device) % len(rotary)],
        query_norm=gentle(layer.query_norm, 1 / (layer.scale * layer.head_size**0.5)),
        key_norm=gentle(layer.key_norm),
    )


def pack_noise(kernels: Kernels, like: Linear, storage: Storage, count: int = 1) -> Linear:
    outputs, inputs = like.outputs * (1 + like.activation.gated), like.inputs

    def matrix() -> Matrix:
        weight: Tensor | Mxfp4 = noise(kernels, outputs, inputs) / inputs**0.5
        if storage == "mxfp4":
            integers = partial(torch.randint, dtype=torch.uint8, device=kernels.device)
            weight = Mxfp4(
                integers(256, (outputs, inputs // 2)), integers(119, 122, (outputs, inputs // MXFP4_GROUP))
            )
        return Matrix(weight, noise(kernels, outputs))

    quantization = None if storage == "mxfp4" else storage
    return kernels.pack((matrix() for _ in range(count)), like.activation, quantization, count)


def try_linear(like: Linear, storage: Storage, rows: int, kernels: Kernels) -> Tensor:
    outputs = min(max(like.outputs, 16), MOST_WEIGHTS // like.inputs // 64 * 64)
    linear, x = (
        pack_noise(kernels, replace(like, outputs=outputs), storage),
        noise(kernels, rows, like.inputs),
    )
    return torch.cat([kernels.linear(x, linear), kernels.linear(x[:1], linear, float32=True)])


def try_experts(experts: Experts, storage: Storage, rows: int, kernels: Kernels) -> Tensor:
    width = min(experts.down.inputs, EXPERT_WIDTH)
    up = pack_noise(kernels, replace(experts.up, outputs=width), storage, experts.count)
    down = pack_noise(kernels, replace(experts.down, inputs=width), storage, experts.count)
    x, logits = noise(kernels, rows, up.inputs), noise(kernels, rows, experts.count).float()
    return kernels.experts(x, logits, replace(experts, up=up, down=down))


def try_rows(norm: Norm, kernels: Kernels) -> Tensor:
    """The small operations, in a chain."""
    x, ids = (
        noise(kernels, 3, len(norm.weight)),
        torch.tensor([2, 0, 2], dtype=torch.int32, device=kernels.device),
    )
    residual = kernels.embed(kernels.pack([Matrix(x)]), ids, 1.5)
    gated = kernels.gate(kernels.add_norm(residual, x, norm, 0.5), x, Activation("sigmoid"))
    return torch.cat([kernels.take(gated, ids), kernels.norm(kernels.add(residual, x), norm)])


def try_sampling(vocabulary: int, kernels: Kernels) -> Tensor:
    """Greedy, unfiltered and filtered tokens, and their scores. Each row tells which token it took."""
    logits = 3 * torch.randn(3, vocabulary, device=kernels.device)
    new = partial(torch.tensor, device=kernels.device)
    batch = SamplingBatch(
        temperature=new([0.0, 1.0, 2.0]),
        top_k=new([0, 0, 40]).int(),
        top_p=new([1.0, 1.0, 0.7]),
        min_p=new([0.0, 0.0, 0.01]),
        keys=new([1, -(2**50), 3**30]),
        limits=new([vocabulary] * 3).int(),
    )
    scores = kernels.score(logits, kernels.sample(logits, batch), 3)
    return torch.cat([scores.chosen[:, None], scores.top_logprobs], dim=1)


def trials(model: Model, quantization: Quantization | None, context: int) -> dict[str, Trial]:
    """One trial for each shape in the model, by a name that tells the shapes apart."""
    found: dict[str, Trial] = {}
    for layer in model.parameters.mixers.values():
        if isinstance(layer, Attention):
            window = f", window {layer.window}" if layer.window else ""
            name = f"attention ({layer.heads}/{layer.kv_heads} heads of {layer.head_size}{window})"
        else:
            name = f"delta rule ({layer.value_heads} heads of {layer.key_size} by {layer.value_size})"
        found[name] = partial(try_mixer, layer, context)
    for projection, linear in model.parameters.linears.items():
        if len(projection.matrices) == 1:
            storage = None if projection.narrowest == "float" else quantization
            name = f"matmul ({linear.inputs} by {linear.outputs}, {linear.activation.kind})"
            found[name] = partial(try_linear, linear, storage, context)
    for part, experts in model.parameters.experts.items():
        name = f"experts ({experts.top_k} of {experts.count})"
        found[name] = partial(
            try_experts, experts, "mxfp4" if part.up.matrices[0].exponents else quantization, context
        )
    found |= {
        f"norm (of {len(norm.weight)})": partial(try_rows, norm) for norm in model.parameters.norms.values()
    }
    return found | {"sampling": partial(try_sampling, model.spec.vocab_size)}


def deviation(kernels: Kernels, trial: Trial) -> float:
    """The largest difference from the reference, as a share of its row's size. NaN counts as infinite."""
    results = []
    for candidate in kernels, ReferenceKernels(kernels.device, kernels.dtype, kernels.cache_dtype):
        torch.manual_seed(0)
        results.append(trial(candidate).float())
    actual, expected = results
    sizes = expected.abs().amax(1, keepdim=True)
    return float(((actual - expected).abs() / sizes).nan_to_num(torch.inf, torch.inf).max())


def tolerance(kernels: Kernels) -> float:
    return max(TOLERANCE[kernels.dtype], TOLERANCE[kernels.cache_dtype])


def check_kernels(kernels: Kernels, model: Model, quantization: Quantization | None = None) -> None:
    advice = "--backend reference serves without it, slowly"
    with torch.random.fork_rng([kernels.device] if kernels.device.type == "cuda" else []):
        for name, trial in trials(model, quantization, CONTEXT[kernels.device.type]).items():
            try:
                error = deviation(kernels, trial)
            except Exception as failure:
                cause = (str(failure).strip() or repr(failure)).splitlines()[0].rstrip(".")
                raise EngineError(
                    f"The kernel for {name} failed on this device ({cause}); {advice}."
                ) from failure
            if error > tolerance(kernels):
                raise EngineError(
                    f"The kernel for {name} differs from the reference by {error:.2g} on this device, where "
                    f"rounding explains {tolerance(kernels):.2g}; {advice}."
                )
