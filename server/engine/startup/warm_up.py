"""Makes the caches, and runs made-up steps so that nothing compiles later and a step's cost is known."""

from dataclasses import replace
from math import ceil
from time import perf_counter

import numpy as np
import torch

from tailrace.kernels.interface import PAGE_SIZE, Kernels, Matrix
from tailrace.models.spec import AttentionSpec, StackSpec, find
from tailrace.models.weights import Projection
from tailrace.server.engine.executor import Executor
from tailrace.server.engine.inputs import Inputs, Span
from tailrace.server.engine.processes.ranks import Ranks
from tailrace.server.engine.recordings import SHORT_QUERY
from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.sampling.sampler import Pick, Sampler
from tailrace.server.engine.startup import budget
from tailrace.server.engine.startup.loading import LoadedModel
from tailrace.server.engine.transfer import fence
from tailrace.server.messages import Request, Sampling
from tailrace.server.scheduler.costs import StepCosts
from tailrace.server.scheduler.layout import Layout, plan_layout

TIMED_ROWS = {"cpu": 48, "cuda": 2048}  # enough for arithmetic to outweigh reading the weights


def start_executor(
    loaded: LoadedModel, ranks: Ranks, staged: bool, draft_bytes: int = 0
) -> tuple[Executor, StepCosts]:
    """Every rank does the same, in the same order."""
    config, _, model, length = loaded
    device, groups = model.kernels.device, budget.cache_groups(model)
    step_tokens = budget.step_tokens(config, device)
    sequences = min(config.max_num_seqs, step_tokens)
    if device.type == "cuda":
        # What the largest step needs stays with torch's allocator, and so no longer counts as free.
        torch.cuda.empty_cache()
        layout = Layout(groups, [1] * len(groups), length, sequences, step_tokens)
        warm_up_every_size(Executor(model, model.new_caches(layout.pages), layout, staged))

    cache_bytes = ranks.least(budget.cache_bytes(config, device, draft_bytes), device)
    layout = plan_layout(
        groups, cache_bytes, length, config.max_model_len is not None, sequences, step_tokens
    )
    layout = replace(layout, sparing=not config.fills_kv_cache(device.type))
    executor = Executor(model, model.new_caches([pages + 1 for pages in layout.pages]), layout, staged)
    if device.type == "cuda":  # Triton specialises on strides, which follow from the layout
        warm_up_every_size(executor)
    if not config.enforce_eager:
        executor.record()
    costs = StepCosts(context_per_row(model.spec.stack))
    if device.type == "cuda" or model.kernels.replays_any_rows:  # the others compile nothing, and are slow
        calibrate(executor, costs)
        warm_up_sampling(executor, rows=1)
        if draft_bytes:
            warm_up_int8(model.kernels)
    return executor, costs


def context_per_row(stack: StackSpec) -> float:
    """How many tokens a row attends to for the arithmetic of its linear layers."""
    linears = sum(part.matrices[0].parameters for part in find(stack.layers, Projection))
    return linears / max(sum(2 * part.heads * part.head_size for part in find(stack, AttentionSpec)), 1)


def fill_with_zeros(inputs: Inputs, layout: Layout, rows: int, query: int) -> None:
    """About this many rows, on page 0, which no request uses."""
    query = min(query, rows, inputs.max_rows, layout.max_model_len)
    sequences = min(min(rows, inputs.max_rows) // query, inputs.max_sequences)
    table = np.zeros((len(layout.groups), ceil(query / PAGE_SIZE)), np.int32)
    inputs.fill([Span([0] * query, 0, 0, table, source_length=1)] * sequences, range(sequences))


def warm_up(executor: Executor, rows: int, query: int) -> float:
    """Returns the seconds per row."""
    if encoder := executor.encoder:
        fill_with_zeros(encoder.inputs, executor.layout, rows, query)
        encoder.run()
        fence(executor.kernels.device)()
    started = perf_counter()
    fill_with_zeros(executor.inputs, executor.layout, rows, query)
    executor.forward()
    fence(executor.kernels.device)()
    return (perf_counter() - started) / executor.inputs.rows


def warm_up_every_size(executor: Executor) -> None:
    """Takes as much memory as any step will."""
    largest = executor.encoder.inputs if executor.encoder else executor.inputs
    for power in range(largest.max_rows.bit_length() + 1):
        for query in (1, SHORT_QUERY, 2**power):
            warm_up(executor, 2**power, query)
        warm_up_sampling(executor, min(2**power, executor.logit_rows))


def warm_up_sampling(executor: Executor, rows: int) -> None:
    kernels, inputs, vocab_size = executor.kernels, executor.inputs, executor.model.spec.vocab_size
    table = np.zeros((len(executor.layout.groups), 1), np.int32)
    tokens = [0] * min(rows, PAGE_SIZE, executor.layout.max_model_len)
    inputs.fill([Span(tokens, 0, 0, table, source_length=1)], [0] * rows)
    logits = executor.model.logits(executor.model.forward(inputs.live_batch(), executor.caches))
    state = RequestState(Request(0, (0,), 1, Sampling(logit_bias=((0, 1.0),))), vocab_size)
    sampler = Sampler(kernels, vocab_size, executor.logit_rows, inputs.staged)
    kernels.score(logits, sampler.sample(logits, [Pick(state, 1, [])] * rows), 1)


def warm_up_int8(kernels: Kernels) -> None:
    """Compiles what the draft model will need, so that adopting it does not stall the streams."""
    weight = torch.ones(64, 64)
    kernels.linear(weight, kernels.pack([Matrix(weight)], quantization="int8"))


def calibrate(executor: Executor, costs: StepCosts) -> None:
    rows = TIMED_ROWS[executor.kernels.device.type]
    costs.floor_seconds = min(warm_up(executor, 1, 1) for _ in range(3))
    costs.row_seconds = warm_up(executor, rows, rows)
