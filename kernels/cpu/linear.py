"""The operations that read packed weights, as stages of a program."""

import torch
from torch import Tensor

from tailrace.kernels.cpu import matmul, rowwise
from tailrace.kernels.cpu.formats import STORAGE, Format
from tailrace.kernels.cpu.functions import ACTIVATIONS
from tailrace.kernels.cpu.launcher import Launcher
from tailrace.kernels.cpu.packing import PackedLinear
from tailrace.kernels.cpu.program import Grid
from tailrace.kernels.cpu.tile import WIDE, tile_for, tile_rows, widens
from tailrace.kernels.interface import (
    Linear,
)

MATMUL_ROWS = 264  # per task: their activations stay in the second-level cache


def embed(launcher: Launcher, table: Linear, ids: Tensor, scale: float) -> Tensor:
    assert isinstance(table, PackedLinear)
    source = {"table": table.weights[0], "storage": STORAGE[table.format.name]}
    return launcher.map_rows(rowwise.embed, len(ids), table.inputs, ids=ids, scale=scale, **source)


def multiply(
    launcher: Launcher,
    x: Tensor,
    linear: Linear,
    rows: int,
    copies: int = 1,
    sources: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """With experts, each of the step's rows has `copies` rows here, sorted into `groups`."""
    assert isinstance(linear, PackedLinear)
    form, activation, (count, panels, segments, segment_bytes) = (
        linear.format,
        linear.activation,
        linear.weights.shape,
    )
    # An odd number of slots keeps a tile's segments out of each other's cache sets.
    slots = launcher.empty(segments, (rows * copies | 1) * form.slot_bytes, dtype=torch.uint8)
    operands = {"slots": slots, "slot_bytes": form.slot_bytes}
    launcher.launch(
        matmul.prepare,
        launcher.by_rows._replace(row_factor=copies),
        rows,
        x=x,
        width=linear.inputs,
        sources=sources,
        **operands,
        **form._asdict(),
    )
    out = launcher.empty(rows * copies, linear.outputs)
    grid = Grid(MATMUL_ROWS, blocks=launcher.team.threads // panels, columns=panels)
    launcher.launch(
        matmul.multiply,
        grid if groups is None else Grid(1, columns=panels, row_factor=copies, row_limit=count),
        rows,
        matmul.SUMS_BYTES + widens(form) * segments * WIDE.segment_bytes,
        weights=linear.weights,
        panels=panels,
        segments=segments,
        segment_bytes=segment_bytes,
        finish=linear.finish,
        activation=ACTIVATIONS.index(activation.kind),
        gated=activation.gated,
        limit=activation.limit,
        out=out,
        width=linear.outputs,
        groups=groups,
        **tiles(form),
        **operands,
    )
    return out


def tiles(form: Format) -> dict[str, int]:
    wide = tile_for(WIDE).address if widens(form) else 0
    return {"tile": tile_for(form).address, "tile_rows": tile_rows(form), "wide_tile": wide}
