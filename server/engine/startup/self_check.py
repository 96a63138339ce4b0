"""Checks the chosen kernels against the reference, on the model's own shapes and on the actual device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.interface import (
    IDENTITY,
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    DeltaNet,
    Experts,
    Kernels,
    Linear,
    Matrix,
    Norm,
    Packed,
    Pooling,
    Quantization,
    SamplingBatch,
)
from tailrace.kernels.interface.packed import Scheme
from tailrace.kernels.interface.samples import random_packed
from tailrace.kernels.reference import ReferenceKernels
from tailrace.kernels.triton.weights import DeviceLinear
from tailrace.models.model import Model
from tailrace.models.spec import PoolingSpec
from tailrace.server.engine.inputs import Inputs, Span
from tailrace.server.messages import EngineError
from tailrace.server.scheduler.layout import CacheGroup, Layout

Case = Callable[[Kernels], Tensor]  # gives about the same on every back end, from the same seed
Storage = Quantization | Scheme | None

# Of a row's size. Several roundings of the type stay below this, and a wrong index or mask does not.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
MOST_WEIGHTS = 2**24  # a larger matrix is tried with fewer outputs, since memory may be short
EXPERT_WIDTH = 128
PACKED_OUTPUTS = 192
# A GPU gets enough tokens to split keys and share prefixes. The interpreter is too slow for that.
CONTEXT = {"cpu": 12, "cuda": 300}
# Rows for each matrix: one count for each height of the matmul's tile.
TILE_ROWS = {"cpu": (), "cuda": (8, 40, 136)}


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
        shared = context // PAGE_SIZE
        tables[1][:shared], start = tables[0][:shared], shared * PAGE_SIZE
    else:
        cache = kernels.new_state(layer, pages[-1] + 1)
    cache[0] = cache[first_page:] = torch.nan
    results = []
    end = context + 1
    for spans in [range(context), range(start, end)], [range(context, end), range(end, end + 5)]:
        batch = ragged_batch(spans, tables, kernels.device)
        if isinstance(layer, DeltaNet):
            x = noise(kernels, len(batch.tokens), layer.convolution.shape[1] + 2 * layer.value_heads)
            results.append(kernels.delta_net(x, replace(layer, group=0), cache, batch))
        else:
            qkv = projections(layer, batch, kernels)
            results.append(kernels.attention(qkv, tame(layer, end + 5, kernels), cache, batch))
    return torch.cat([result[:-1] for result in results])


def try_texts(layer: Attention, context: int, kernels: Kernels) -> Tensor:
    batch = ragged_batch([range(5), range(context)], [[0] * ceil(context / PAGE_SIZE)] * 2, kernels.device)
    qkv = projections(layer, batch, kernels)
    return kernels.attention(qkv, tame(layer, context, kernels), None, batch)[:-1]


def try_cross(layer: Attention, context: int, kernels: Kernels) -> Tensor:
    """A token on a long source, beside a prompt on a short one."""
    pages, width = ceil(context / PAGE_SIZE), layer.heads * layer.head_size
    layer, tables = replace(layer, group=0), [list(range(1, pages + 1)), [pages + 1]]
    cache = kernels.new_cache(layer, pages + 2).fill_(torch.nan)
    sources = ragged_batch([range(context), range(5)], tables, kernels.device)
    kernels.store(projections(layer, sources, kernels)[:, width:], layer, cache, sources)
    batch = ragged_batch([range(3, 4), range(11)], tables, kernels.device)
    batch = replace(batch, source_lengths=sources.starts.diff())
    return kernels.attention(projections(layer, batch, kernels)[:, :width], layer, cache, batch)[:-1]


def projections(layer: Attention, batch: Batch, kernels: Kernels) -> Tensor:
    """Queries, keys and values whose scores are about 1, whatever the layer's scale."""
    qkv = noise(kernels, len(batch.tokens), (layer.heads + 2 * layer.kv_heads) * layer.head_size)
    qkv[:, : layer.heads * layer.head_size] /= layer.scale * layer.head_size**0.5
    return qkv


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
        weight: Tensor | Packed = noise(kernels, outputs, inputs) / inputs**0.5
        if isinstance(storage, Scheme):
            weight = random_packed(storage, outputs, inputs)
        return Matrix(weight, noise(kernels, outputs))

    quantization = None if isinstance(storage, Scheme) else storage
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


def try_pooling(pooling: Pooling, width: int, context: int, kernels: Kernels) -> Tensor:
    bounds = torch.tensor([0, 5, context], dtype=torch.int32, device=kernels.device)
    return kernels.pool(noise(kernels, context, width), pooling, bounds[:-1], bounds[1:])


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


def mixer_case(layer: Attention | DeltaNet, cached: bool, context: int) -> tuple[str, Case]:
    if isinstance(layer, DeltaNet):
        name = f"delta rule ({layer.value_heads} heads of {layer.key_size} by {layer.value_size})"
        return name, partial(try_mixer, layer, context)
    window = f", window {layer.window}" if layer.window else ""
    name = f"{layer.mask} attention ({layer.heads}/{layer.kv_heads} heads of {layer.head_size}{window})"
    if layer.mask == "cross":
        return name, partial(try_cross, layer, context)
    return name, partial(try_mixer if cached and layer.mask == "causal" else try_texts, layer, context)


def schemes(linear: Linear) -> tuple[Scheme, ...]:
    assert isinstance(linear, DeviceLinear)
    return tuple(part.scheme for part in linear.parts if part.scheme)


def cases(model: Model, quantization: Quantization | None) -> dict[str, Case]:
    """One case for each shape in the model, by a name that tells the shapes apart."""
    parameters, head, context = model.parameters, model.spec.head, CONTEXT[model.kernels.device.type]
    generates = not isinstance(head, PoolingSpec)
    found = dict(mixer_case(layer, generates, context) for layer in parameters.mixers.values())
    for projection, linear in parameters.linears.items():
        if len(projection.matrices) == 1:
            storage = None if projection.narrowest == "float" else quantization
            found[linear_name(linear)] = partial(try_linear, linear, storage, context)
    by_scheme = {scheme: linear for linear in parameters.linears.values() for scheme in schemes(linear)}
    for number, (scheme, linear) in enumerate(by_scheme.items(), 1):
        name = f"packed matmul (scheme {number}, of {scheme.bits} bits)"
        found[name] = partial(try_linear, Linear(linear.inputs, PACKED_OUTPUTS, IDENTITY), scheme, context)
    for experts in parameters.experts.values():
        found[experts_name(experts)] = partial(try_experts, experts, quantization, context)
    for norm in parameters.norms.values():
        found[f"norm (of {len(norm.weight)})"] = partial(try_rows, norm)
    if not isinstance(head, PoolingSpec):
        return found | {"sampling": partial(try_sampling, model.spec.vocab_size)}
    width = parameters.linears[model.spec.embedding].inputs
    return found | {f"{mode} pooling": partial(try_pooling, mode, width, context) for mode in head.modes}


def linear_name(linear: Linear) -> str:
    return f"matmul ({linear.inputs} by {linear.outputs}, {linear.activation.kind})"


def experts_name(experts: Experts) -> str:
    return f"experts ({experts.top_k} of {experts.count})"


def distance(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of its row's size. NaN counts as infinite."""
    sizes = expected.float().abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return float(((actual.float() - expected).abs() / sizes).nan_to_num(torch.inf, torch.inf).max())


def deviation(kernels: Kernels, case: Case) -> float:
    """From the reference."""
    results = []
    for candidate in kernels, ReferenceKernels(kernels.device, kernels.dtype, kernels.cache_dtype):
        torch.manual_seed(0)
        results.append(case(candidate))
    return distance(*results)


def tile_deviation(kernels: Kernels, loaded: Linear | Experts) -> float:
    """Between the same rows in steps of each size. These are the model's own weights and compiled code."""
    fewest, *counts = TILE_ROWS[kernels.device.type]
    if isinstance(loaded, Linear):
        inputs, share = [noise(kernels, fewest, loaded.inputs)], 1.0
        operation: Callable[..., Tensor] = partial(kernels.linear, linear=loaded)
    else:
        inputs = [noise(kernels, fewest, loaded.up.inputs), noise(kernels, fewest, loaded.count).float()]
        operation, share = partial(kernels.experts, experts=loaded), loaded.top_k / loaded.count
    expected, copies = operation(*inputs), [ceil(rows / share / fewest) for rows in counts]
    results = (operation(*(x.repeat(times, 1) for x in inputs)) for times in copies)
    return max(distance(result.unflatten(0, (-1, fewest)), expected) for result in results)


def tiled(model: Model) -> list[tuple[str, Linear | Experts]]:
    """One of each shape and scheme that the tile matmul takes. A few outputs are too few to have a size."""
    found: dict[tuple[str, tuple[Scheme, ...]], Linear | Experts] = {}
    for projection, linear in model.parameters.linears.items():
        if len(projection.matrices) == 1 and schemes(linear) and linear.outputs >= 16:
            found[linear_name(linear), schemes(linear)] = linear
    for experts in model.parameters.experts.values():
        found[experts_name(experts), schemes(experts.up) + schemes(experts.down)] = experts
    return [(name, loaded) for (name, _), loaded in found.items()]


def tolerance(kernels: Kernels) -> float:
    return max(TOLERANCE[kernels.dtype], TOLERANCE[kernels.cache_dtype])


def check_kernels(kernels: Kernels, model: Model, quantization: Quantization | None = None) -> None:
    with torch.random.fork_rng([kernels.device] if kernels.device.type == "cuda" else []):
        for name, case in cases(model, quantization).items():
            require(kernels, name, "from the reference", partial(deviation, kernels, case))
        for name, loaded in tiled(model) if TILE_ROWS[kernels.device.type] else ():
            require(kernels, name, "between its tiles", partial(tile_deviation, kernels, loaded))


def require(kernels: Kernels, name: str, how: str, measure: Callable[[], float]) -> None:
    advice = "--backend reference serves without it, slowly"
    try:
        error = measure()
    except Exception as failure:
        cause = (str(failure).strip() or repr(failure)).splitlines()[0].rstrip(".")
        raise EngineError(f"The kernel for {name} failed on this device ({cause}); {advice}.") from failure
    if error > tolerance(kernels):
        raise EngineError(
            f"The kernel for {name} differs {how} by {error:.2g} on this device, where "
            f"rounding explains {tolerance(kernels):.2g}; {advice}."
        )
