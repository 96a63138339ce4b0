"""Runs made-up steps, so that nothing compiles later and the first real step's cost is known."""

from time import perf_counter

import numpy as np
import torch

from tailrace.kernels.interface import PAGE_SIZE, Attention, Kernels, Matrix
from tailrace.models.decoder import Decoder
from tailrace.models.spec import find
from tailrace.models.weights import Projection
from tailrace.server.engine.inputs import Span
from tailrace.server.engine.model import SHORT_QUERY, Model
from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.sampling.sampler import Pick, Sampler
from tailrace.server.engine.transfer import fence
from tailrace.server.messages import Request, Sampling
from tailrace.server.scheduler.costs import StepCosts
from tailrace.server.scheduler.layout import Layout

TIMED_ROWS = {"cpu": 48, "cuda": 2048}  # enough for arithmetic to outweigh reading the weights


def context_per_row(decoder: Decoder) -> float:
    """How many tokens a row attends to for the arithmetic of its linear layers."""
    linears = sum(part.matrices[0].parameters for part in find(decoder.spec.layers, Projection))
    layers = [layer for layer in decoder.layers if isinstance(layer, Attention)]
    return linears / max(sum(2 * layer.heads * layer.head_size for layer in layers), 1)


def rehearse(model: Model, layout: Layout, rows: int, query: int) -> float:
    """Runs about this many rows on page 0, which no request uses, and returns the seconds per row."""
    query = min(query, rows, layout.step_tokens, layout.max_model_len)
    sequences = min(min(rows, layout.step_tokens) // query, layout.max_sequences)
    table = np.zeros((len(layout.groups), -(-query // PAGE_SIZE)), np.int32)
    started = perf_counter()
    model.inputs.fill([Span([0] * query, 0, 0, table)] * sequences)
    model.forward()
    model.logits(range(sequences))
    fence(model.kernels.device)()
    return (perf_counter() - started) / (sequences * query)


def rehearse_every_size(model: Model, layout: Layout) -> None:
    for power in range(layout.step_tokens.bit_length() + 1):
        for query in (1, SHORT_QUERY, 2**power):
            rehearse(model, layout, 2**power, query)
        model.logits([0] * min(2**power, model.logit_rows))


def rehearse_sampling(model: Model, sampler: Sampler, rows: int) -> None:
    logits = model.logits([0] * rows)
    state = RequestState(Request(0, (0,), 1, Sampling(logit_bias=((0, 1.0),))), logits.shape[1])
    model.kernels.score(logits, sampler.sample(logits, [Pick(state, 1, [])] * rows), 1)


def rehearse_int8(kernels: Kernels) -> None:
    """Compiles what the int8 copy will need, so that adopting it does not stall the streams."""
    weight = torch.ones(64, 64)
    kernels.linear(weight, kernels.pack([Matrix(weight)], quantization="int8"))


def calibrate(model: Model, layout: Layout, costs: StepCosts) -> None:
    rows = TIMED_ROWS[model.kernels.device.type]
    costs.floor_seconds = min(rehearse(model, layout, 1, 1) for _ in range(3))
    costs.row_seconds = rehearse(model, layout, rows, rows)
