"""The operations that read packed weights, as stages of a program."""

import torch
from torch import Tensor

from tailrace.kernels.cpu import matmul, rowwise
from tailrace.kernels.cpu.formats import FLOAT32, PANEL, STORAGE, Format
from tailrace.kernels.cpu.functions import ACTIVATIONS
from tailrace.kernels.cpu.launcher import Launcher
from tailrace.kernels.cpu.packing import PanelLinear, Panels
from tailrace.kernels.cpu.prepare import prepare
from tailrace.kernels.cpu.program import Grid
from tailrace.kernels.cpu.tile import TILE_ROWS, WIDEN_ROWS, tile_for, tile_rows, widened, widens
from tailrace.kernels.interface import IDENTITY, Activation, Linear, Transform

TASK_BYTES = 450_000  # of a task's activations, which should stay in the second-level cache
TASK_TILES = range(6, 23)  # fewer would not repay fetching a panel


def embed(launcher: Launcher, table: Linear, ids: Tensor, scale: float) -> Tensor:
    assert isinstance(table, PanelLinear)
    [part] = table.parts
    assert part.transform == Transform()
    form, weights, out = part.format, part.weights[0], launcher.empty(len(ids), table.inputs)
    given = {"table": weights, "ids": ids, "scale": scale, "out": out, "width": table.inputs}
    if form.packed:
        tile, segments = tile_for(form._replace(operand=FLOAT32)).address, weights.shape[1]
        given |= {
            "tile": tile,
            "segments": segments,
            "segment_bytes": form.segment_bytes,
            "finish": part.finish,
        }
        room = 4 * PANEL * segments * form.span
        launcher.launch(matmul.embed_packed, launcher.by_rows, len(ids), room, **given)
    else:
        launcher.launch(rowwise.embed, launcher.by_rows, len(ids), storage=STORAGE[form.name], **given)
    return out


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
    assert isinstance(linear, PanelLinear)
    by_rows = launcher.by_rows._replace(row_factor=copies)

    def multiply_part(part: Panels, activation: Activation, out: Tensor) -> None:
        form, (count, panels, segments, segment_bytes) = part.format, part.weights.shape
        columns, wide = segments * form.span, widened(form)
        # An odd number of slots keeps a tile's segments out of each other's cache sets.
        slots = launcher.empty(
            columns // form.depth, (rows * copies | 1) * form.slot_bytes, dtype=torch.uint8
        )
        operands = {"slots": slots, "slot_bytes": form.slot_bytes, "groups": groups}
        launcher.launch(
            prepare,
            by_rows,
            rows,
            4 * columns,
            x=x,
            width=linear.inputs,
            columns=columns,
            sources=sources,
            order=part.transform.order,
            scales=part.transform.scales,
            rotated=part.transform.rotated,
            operand=form.operand,
            depth=form.depth,
            group=form.group,
            zero=form.zero,
            shares_mantissas=form.shares_mantissas,
            **operands,
        )
        fitting = TASK_BYTES // (TILE_ROWS * len(slots) * form.slot_bytes)
        grid = Grid(
            TILE_ROWS * min(max(fitting, TASK_TILES[0]), TASK_TILES[-1]),
            blocks=launcher.team.threads // panels,
            columns=panels,
        )
        launcher.launch(
            matmul.multiply,
            grid if groups is None else Grid(1, columns=panels, row_factor=copies, row_limit=count),
            rows,
            matmul.SUMS_BYTES + widens(form) * columns // wide.span * wide.segment_bytes,
            distance=matmul.NARROW_PREFETCH_DISTANCE if form.bits < 8 else matmul.PREFETCH_DISTANCE,
            widen_rows=tile_rows(form) + 1 if form.packed else WIDEN_ROWS,
            wide_segments=columns // wide.span,
            wide_segment_bytes=wide.segment_bytes,
            weights=part.weights,
            panels=panels,
            segments=segments,
            segment_bytes=segment_bytes,
            finish=part.finish,
            activation=ACTIVATIONS.index(activation.kind),
            gated=part.gated,
            limit=activation.limit,
            out=out,
            width=out.shape[1],
            **tiles(form),
            **operands,
        )

    # Gates that lie in another part than what they gate are applied afterwards.
    activation, widths = linear.activation, [part.outputs // (1 + part.gated) for part in linear.parts]
    apart = activation.gated and len(linear.parts) > 1
    products = launcher.empty(rows * copies, sum(widths))
    for part, own in zip(linear.parts, products.split(widths, dim=1), strict=True):
        multiply_part(part, IDENTITY if apart else activation, own)
    if not apart:
        return products
    (gates, values), out = products.chunk(2, dim=1), launcher.empty(rows * copies, linear.outputs)
    kind = {"activation": ACTIVATIONS.index(activation.kind), "limit": activation.limit, "single": False}
    launcher.launch(rowwise.gate, by_rows, rows, x=values, gates=gates, out=out, width=linear.outputs, **kind)
    return out


def tiles(form: Format) -> dict[str, int]:
    wide = tile_for(widened(form)).address if widens(form) else 0
    return {"tile": tile_for(form).address, "tile_rows": tile_rows(form), "wide_tile": wide}
