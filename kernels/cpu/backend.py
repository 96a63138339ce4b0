"""The interface on the CPU: each operation becomes stages of a program. Activations are float32."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cpu import attention as paged
from tailrace.kernels.cpu import delta_net, rowwise, sampling
from tailrace.kernels.cpu import experts as routing
from tailrace.kernels.cpu.cache import store_rows, touch_pages
from tailrace.kernels.cpu.formats import DEPTH, FLOAT_FORMATS, STORAGE
from tailrace.kernels.cpu.functions import ACTIVATIONS
from tailrace.kernels.cpu.launcher import Launcher
from tailrace.kernels.cpu.linear import embed, multiply, tiles
from tailrace.kernels.cpu.memory import Workspace
from tailrace.kernels.cpu.packing import pack
from tailrace.kernels.cpu.program import Grid, Program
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
    Quantization,
    Replay,
    SamplingBatch,
    Scores,
)

EVERYTHING = 1 << 30


class CpuKernels(Kernels, Launcher):
    replays_any_rows = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        cache_dtype: torch.dtype | None = None,
        threads: int = 1,
    ):
        Kernels.__init__(self, device, dtype, cache_dtype)
        Launcher.__init__(self, threads)
        self.stores: list[tuple[Batch, tuple[int, int, int]]] = []  # the recording's, for `touch_pages`

    def record(self, step: Callable[[], Tensor]) -> Replay:
        program, _ = self.recording = Program(self.team), Workspace(self.arena)
        try:
            result = step()
        finally:
            self.recording, stores, self.stores = None, self.stores, []
        if stores:
            batch, layers = stores[0][0], torch.tensor([layer for _, layer in stores])
            given = vars(batch) | {"layers": layers, "sequence_stride": batch.page_tables.stride(1)}
            program.add(touch_pages, Grid(EVERYTHING, columns=len(layers)), given, at_start=True)

        def replay(rows: int, named: int | None = None) -> Tensor:
            program.run(rows)
            return result

        return replay

    def finish_loading(self) -> None:
        torch.set_num_threads(1)  # torch's idle threads spin, and would take cores from ours

    def on_host(self, x: Tensor, update: Callable[[Tensor], object]) -> None:
        if self.recording:
            program, workspace = self.recording
            held = workspace.hold(x)
            program.call_back(lambda rows: update(held[:rows]))
        else:
            update(x)

    def pack(
        self,
        matrices: Iterable[Matrix],
        activation: Activation = IDENTITY,
        quantization: Quantization | None = None,
        count: int = 1,
    ) -> Linear:
        return pack(matrices, activation, quantization, count, self.dtype, self.arena)

    def page_bytes(self, attention: Attention) -> int:
        padded = attention.head_size + -attention.head_size % DEPTH
        return attention.kv_heads * 2 * padded * PAGE_SIZE * self.cache_dtype.itemsize

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        values = self.page_bytes(attention) // self.cache_dtype.itemsize
        return self.arena.zeros(pages, values, dtype=self.cache_dtype)

    def new_state(self, layer: DeltaNet, pages: int) -> Tensor:
        return self.arena.zeros(pages, layer.state_size, dtype=torch.float32)

    def embed(self, table: Linear, ids: Tensor, scale: float = 1.0) -> Tensor:
        return embed(self, table, ids, scale)

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return self.map_rows(rowwise.take, len(rows), x.shape[1], x=x, rows=rows)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self.empty(len(parts[0]), sum(widths))
        for x, target in zip(parts, out.split(widths, dim=1), strict=True):
            self.launch(rowwise.take, self.by_rows, len(x), x=x, rows=None, out=target, width=x.shape[1])
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.add_norm(x, None, norm)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        sums = {"x": residual, "update": update, "scale": scale}
        return self.map_rows(rowwise.add_norm, *residual.shape, run=len(norm.weight), **sums, **vars(norm))

    def add(self, x: Tensor, y: Tensor, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        return self.map_rows(rowwise.add, *x.shape, x=x, y=y, x_scale=x_scale, y_scale=y_scale)

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        kind = {"activation": ACTIVATIONS.index(activation.kind), "limit": activation.limit}
        return self.map_rows(rowwise.gate, *x.shape, x=x, gates=gate, single=gate.shape[1] == 1, **kind)

    def linear(self, x: Tensor, linear: Linear, float32: bool = False) -> Tensor:
        return multiply(self, x, linear, len(x))

    def attention(self, qkv: Tensor, attention: Attention, cache: Tensor | None, batch: Batch) -> Tensor:
        assert cache is not None
        rows, size, kv_heads = len(qkv), attention.head_size, attention.kv_heads
        form, padded, group = FLOAT_FORMATS[cache.dtype], size + -size % DEPTH, attention.heads // kv_heads
        norms = {"query": attention.query_norm, "key": attention.key_norm, "value": attention.value_norm}
        common = {
            "size": size,
            "padded": padded,
            "rotary": attention.rotary,
            "half": 0 if attention.rotary is None else attention.rotary.shape[1] // 2,
            "cache": cache.view(torch.uint8),
            "panel_bytes": padded * PAGE_SIZE * cache.itemsize,
            **{f"{name}_norm": norm and norm.weight for name, norm in norms.items()},
            **{f"{name}_eps": norm and norm.eps for name, norm in norms.items()},
            **addressing(batch, attention.group),
        }
        if attention.stores and self.recording:
            self.stores.append((batch, (cache.data_ptr(), cache[0].nbytes, attention.group)))
        if attention.stores:
            keys, values = qkv[:, attention.heads * size :].chunk(2, dim=1)
            grid = Grid(PAGE_SIZE, columns=kv_heads)
            stored = {"keys": keys, "values": values, "storage": STORAGE[form.name]}
            self.launch(store_rows, grid, rows, 4 * padded, **stored, **common)
        out, tokens = self.empty(rows, attention.heads * size), max(paged.TASK_ROWS // group, 1)
        self.launch(
            paged.attend,
            Grid(tokens, blocks=-(-4 * self.team.threads // kv_heads), columns=kv_heads),
            rows,
            paged.scratch_bytes(tokens * group, padded),
            operand=form.operand,
            slot_bytes=form.slot_bytes,
            queries=qkv,
            group=group,
            scale=attention.scale,
            cap=attention.soft_cap,
            window=attention.window or EVERYTHING,
            sinks=attention.sinks,
            out=out,
            **tiles(form),
            **common,
        )
        return out

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        rows, top_k, count = len(x), experts.top_k, experts.count
        chosen, sources, places = (self.empty(rows, top_k, dtype=torch.int32) for _ in range(3))
        weights, groups = self.empty(rows, top_k), self.empty(count, 3, dtype=torch.int32)
        routes = {
            "chosen": chosen,
            "weights": weights,
            "sources": sources,
            "places": places,
            "groups": groups,
        }
        self.launch(routing.route, self.by_rows, rows, logits=router_logits, **routes, **vars(experts))
        self.launch(routing.sort_by_expert, Grid(EVERYTHING), rows, 4 * count, **routes, **vars(experts))
        hidden = multiply(self, x, experts.up, rows, top_k, sources, groups)
        results = multiply(self, hidden, experts.down, rows, top_k, None, groups)
        return self.map_rows(
            routing.combine, rows, experts.down.outputs, results=results, top_k=top_k, **routes
        )

    def delta_net(self, x: Tensor, layer: DeltaNet, state: Tensor, batch: Batch) -> Tensor:
        rows, (taps, channels), where = len(x), layer.convolution.shape, addressing(batch, layer.group)
        mixed, out = self.empty(rows, channels), self.empty(rows, layer.value_heads * layer.value_size)
        self.launch(
            delta_net.convolve,
            Grid(32, columns=-(-channels // delta_net.TASK_CHANNELS)),
            rows,
            4 * taps * delta_net.TASK_CHANNELS,
            x=x,
            kernel=layer.convolution,
            taps=taps,
            channels=channels,
            out=mixed,
            state=state,
            **where,
        )
        matrices, grid = state[:, (taps - 1) * channels :], Grid(32, columns=layer.value_heads)
        operands = {"mixed": mixed, "gates": x[:, channels:], "out": out, "state": matrices}
        self.launch(delta_net.recur, grid, rows, **operands, **where, **vars(layer))
        return out

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        rows, width = logits.shape
        out, room = torch.empty(rows, dtype=torch.int32), sampling.padded(width)
        given = {"logits": logits, "width": width, "room": room, "out": out}
        self.launch(sampling.sample, Grid(1), rows, 12 * room, **given, **batch._asdict())
        return out

    def score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        rows, width = logits.shape
        top = min(top, width)
        scores = Scores(torch.empty(rows), torch.empty(rows, top, dtype=torch.int32), torch.empty(rows, top))
        given = {"logits": logits, "width": width, "tokens": tokens, "top": top}
        self.launch(sampling.score, Grid(1), rows, **given, **scores._asdict())
        return scores


def addressing(batch: Batch, group: int) -> dict[str, Any]:
    return vars(batch) | {"tables": batch.page_tables[group]}
