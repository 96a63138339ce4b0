"""A mixture of experts: choose, group the rows by expert, and multiply twice. The host never sees a count."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.interface import IDENTITY, Experts
from tailrace.kernels.triton.gpu import Gpu, await_inputs
from tailrace.kernels.triton.matmul import ExpertRoutes, multiply
from tailrace.kernels.triton.pointwise import finish
from tailrace.kernels.triton.weights import DeviceLinear


@triton.jit(do_not_specialize=["rows"])
def route_kernel(
    ranks: tl.tensor, chosen: tl.tensor, factors: tl.tensor,
    logits: tl.tensor, stride: int, rows: int, scales: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each expert's rank in each row, or -1, and each pair's expert and routing weight."""
    if DEPENDENT:
        await_inputs()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, LANES)[None, :]
    live = (row < rows) & (expert < EXPERTS)
    scores = tl.load(logits + row.to(tl.int64) * stride + expert, live, 0.0).to(tl.float32)
    # Even a row of NaN chooses TOP_K different experts.
    scores = tl.where(expert < EXPERTS, tl.where(scores > -1e30, scores, -1e30), float("-inf"))
    rank = tl.full((ROWS, LANES), -1, tl.int32)
    for place in range(TOP_K):
        best = tl.argmax(tl.where(rank < 0, scores, float("-inf")), 1)
        rank = tl.where(expert == best[:, None], place, rank)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    if RENORMALIZE:
        weights = tl.where(rank >= 0, weights, 0.0)
    weights /= tl.sum(weights, 1)[:, None]
    if scales is not None:
        weights *= tl.load(scales + expert, expert < EXPERTS, 0.0)
    tl.store(ranks + expert * rows + row, rank, live)
    tl.store(chosen + rank * rows + row, expert, live & (rank >= 0))
    tl.store(factors + rank * rows + row, weights, live & (rank >= 0))


@triton.jit(do_not_specialize=["rows"])
def group_kernel(
    counts: tl.tensor, members: tl.tensor, ranks: tl.tensor, rows: int,
    EXPERTS: tl.constexpr, RUNS: tl.constexpr, ROWS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    if DEPENDENT:
        await_inputs()
    expert = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None]
    count = expert * 0
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[None, :]
        rank = tl.load(ranks + expert * rows + row, (expert < EXPERTS) & (row < rows), -1)
        chosen = (rank >= 0).to(tl.int32)
        tl.store(members + expert * rows + count + tl.cumsum(chosen, 1) - 1, rank * rows + row, rank >= 0)
        count += tl.sum(chosen, 1)[:, None]
    tl.store(counts + expert, count, expert < EXPERTS)


def mix_experts(gpu: Gpu, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    up, down, rows = experts.up, experts.down, len(x)
    assert isinstance(up, DeviceLinear) and isinstance(down, DeviceLinear) and down.activation == IDENTITY
    ranks = x.new_empty(experts.count, rows, dtype=torch.int32)
    routes = ExpertRoutes(
        ranks.new_empty(experts.count), torch.empty_like(ranks), ranks.new_empty(experts.top_k * rows)
    )
    factors = torch.empty_like(routes.experts, dtype=torch.float32)
    height, runs = gpu.runs_per_program(experts.count), gpu.runs_per_program(512)
    gpu.launch(
        route_kernel, (triton.cdiv(rows, height),),
        ranks, routes.experts, factors, router_logits, router_logits.stride(0), rows, experts.scales,
        EXPERTS=experts.count, TOP_K=experts.top_k, RENORMALIZE=experts.renormalize,
        ROWS=height, LANES=triton.next_power_of_2(experts.count),
    )  # fmt: skip
    gpu.launch(
        group_kernel, (triton.cdiv(experts.count, runs),), routes.counts, routes.members, ranks, rows,
        EXPERTS=experts.count, RUNS=runs, ROWS=512,
    )  # fmt: skip
    hidden = finish(gpu, multiply(gpu, x, up, x.dtype, routes), None, up.activation, x.dtype)
    weighted = multiply(gpu, hidden, down, x.dtype, routes, factors)
    return finish(gpu, weighted.view(experts.top_k, rows, down.outputs), None, IDENTITY, x.dtype)
