"""The interface on the CPU: each operation becomes stages of a program. Activations are float32."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil

import torch
from torch import Tensor

from tailrace.kernels.cpu import experts as routing
from tailrace.kernels.cpu import mixers, rowwise, sampling
from tailrace.kernels.cpu.functions import ACTIVATIONS
from tailrace.kernels.cpu.launcher import Launcher
from tailrace.kernels.cpu.linear import embed, multiply
from tailrace.kernels.cpu.lora import lora_linear, pack_lora
from tailrace.kernels.cpu.memory import Workspace
from tailrace.kernels.cpu.packing import pack
from tailrace.kernels.cpu.pooling import POOLINGS, pool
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
    Pooling,
    Quantization,
    Replay,
    SamplingBatch,
    Scores,
)
from tailrace.kernels.interface.lora import Lora, LowRank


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
        self.stores: list[mixers.CacheWrite] = []  # the recording's
        self.programs: list[Program] = []  # the recording's: for all rows, then for the named ones

    def record(self, step: Callable[[], Tensor]) -> Replay:
        programs = self.programs = [Program(self.team)]
        self.recording = programs[0], Workspace(self.arena)
        try:
            result = step()
        finally:
            self.recording, self.programs, stores, self.stores = None, [], self.stores, []
        if stores:
            mixers.touch_pages_first(programs[0], stores)
        # A recording that begins with `take` has nothing for all rows, and need not wake the threads for it.
        busy = [(index, program) for index, program in enumerate(programs) if any(map(any, program.parts))]

        def replay(rows: int, named: int | None = None) -> Tensor:
            counts = rows, rows if named is None else named
            for index, program in busy:
                if counts[index]:
                    program.run(counts[index])
            return result

        return replay

    def _turn_to_named_rows(self) -> None:
        if self.recording and len(self.programs) == 1:
            self.programs.append(Program(self.team))
            self.recording = self.programs[1], self.recording[1]

    def finish_loading(self) -> None:
        torch.set_num_threads(1)  # torch's idle threads spin, and would take cores from ours

    def share_cores(self, engines: int) -> None:
        self.team.active = ceil(self.team.threads / engines)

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
        return attention.kv_heads * 2 * mixers.padded_size(attention) * PAGE_SIZE * self.cache_dtype.itemsize

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        values = self.page_bytes(attention) // self.cache_dtype.itemsize
        return self.arena.zeros(pages, values, dtype=self.cache_dtype)

    def new_state(self, layer: DeltaNet, pages: int) -> Tensor:
        return self.arena.zeros(pages, layer.state_size, dtype=torch.float32)

    def embed(self, table: Linear, ids: Tensor, scale: float = 1.0) -> Tensor:
        return embed(self, table, ids, scale)

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        self._turn_to_named_rows()
        return self.map_rows(rowwise.take, len(rows), x.shape[1], x=x, rows=rows)

    def pool(self, x: Tensor, pooling: Pooling, starts: Tensor, ends: Tensor) -> Tensor:
        self._turn_to_named_rows()
        kind = POOLINGS.index(pooling)
        return self.map_rows(pool, len(starts), x.shape[1], x=x, pooling=kind, starts=starts, ends=ends)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self.empty(len(parts[0]), sum(widths))
        for x, target in zip(parts, out.split(widths, dim=1), strict=True):
            self.launch(rowwise.take, self.by_rows, len(x), x=x, rows=None, out=target, width=x.shape[1])
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.add_norm(x, None, norm)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm, scale: float = 1.0, float32: bool = False
    ) -> Tensor:
        sums = {"x": residual, "update": update, "scale": scale}
        terms = {"weight": norm.weight, "bias": norm.bias, "eps": norm.eps, "centered": norm.centered}
        return self.map_rows(rowwise.add_norm, *residual.shape, run=len(norm.weight), **sums, **terms)

    def add(self, x: Tensor, y: Tensor, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        return self.map_rows(rowwise.add, *x.shape, x=x, y=y, x_scale=x_scale, y_scale=y_scale)

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        kind = {"activation": ACTIVATIONS.index(activation.kind), "limit": activation.limit}
        return self.map_rows(rowwise.gate, *x.shape, x=x, gates=gate, single=gate.shape[1] == 1, **kind)

    def linear(self, x: Tensor, linear: Linear, float32: bool = False) -> Tensor:
        return multiply(self, x, linear, len(x))

    def pack_lora(self, updates: Sequence[LowRank], gated: bool) -> Lora:
        return pack_lora(updates, gated, self.dtype, self.arena)

    def lora_linear(
        self,
        x: Tensor,
        linear: Linear,
        lora: Lora,
        adapters: Tensor,
        named: Tensor | None,
        float32: bool = False,
    ) -> Tensor:
        return lora_linear(self, x, linear, lora, adapters, named)

    def attention(self, qkv: Tensor, attention: Attention, cache: Tensor | None, batch: Batch) -> Tensor:
        if cache is None:
            return mixers.attend_texts(self, qkv, attention, batch, self.cache_dtype)
        if attention.stores:
            self.store(qkv[:, attention.heads * attention.head_size :], attention, cache, batch)
        return mixers.attend_pages(self, qkv, attention, cache, batch)

    def store(self, kv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> None:
        if self.recording:
            self.stores.append(mixers.CacheWrite(batch, cache, attention.group))
        mixers.store(self, kv, attention, cache, batch)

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
            "count": count,
            "top_k": top_k,
        }
        self.launch(
            routing.route,
            self.by_rows,
            rows,
            logits=router_logits,
            renormalize=experts.renormalize,
            scales=experts.scales,
            **routes,
        )
        self.launch(routing.sort_by_expert, Grid(mixers.EVERYTHING), rows, 4 * count, **routes)
        hidden = multiply(self, x, experts.up, rows, top_k, sources, groups)
        results = multiply(self, hidden, experts.down, rows, top_k, None, groups)
        return self.map_rows(routing.combine, rows, experts.down.outputs, results=results, **routes)

    def delta_net(self, x: Tensor, layer: DeltaNet, state: Tensor, batch: Batch) -> Tensor:
        return mixers.delta_rule(self, x, layer, state, batch)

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
