"""The step loop of embedders and classifiers. Texts are packed side by side, and leave nothing cached."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tailrace.kernels.interface import PAGE_SIZE
from tailrace.models.spec import AttentionSpec, PoolingSpec, find
from tailrace.server.engine.inputs import Inputs, Span
from tailrace.server.engine.recordings import Recordings
from tailrace.server.engine.startup import budget
from tailrace.server.engine.startup.loading import LoadedModel
from tailrace.server.engine.transfer import download, fence
from tailrace.server.messages import Pooled, PoolRequest, Ready, Stats, Update
from tailrace.server.scheduler.layout import Layout, plan_layout
from tailrace.server.scheduler.texts import TextChunk, Texts, TextScheduler


class PoolingStep(NamedTuple):
    chunks: list[TextChunk]
    vectors: Tensor  # on the host, once `wait` returns
    wait: Callable[[], None]


class LongTexts:
    """A causal model that pools its last row can take a text in chunks, with others' steps between them."""

    def __init__(self, loaded: LoadedModel, step_tokens: int, staged: bool):
        config, _, model, length = loaded
        device, self.rotary_switch = model.kernels.device, model.spec.rotary_switch
        # One text has all the pages, so a window has no reason to give any back.
        groups = [replace(group, kind="full", window=None) for group in budget.cache_groups(model)]
        cache_bytes = budget.cache_bytes(config, device, draft_bytes=0)
        layout = plan_layout(groups, cache_bytes, length, config.max_model_len is not None, 1, step_tokens)
        self.max_model_len, pages = layout.max_model_len, ceil(layout.max_model_len / PAGE_SIZE)
        self.table = np.tile(np.arange(1, pages + 1, dtype=np.int32), (len(groups), 1))
        self.inputs = Inputs(layout, device, staged)
        caches = model.new_caches([pages + 1] * len(groups))
        self.recordings = Recordings(model.kernels, self.inputs, partial(model.pool, caches=caches), 1)
        if not (staged or config.enforce_eager):  # on a GPU, chunks are too large to gain from a graph
            self.recordings.record(step_tokens)
        for power in range(min(step_tokens, self.max_model_len).bit_length() if device.type == "cuda" else 0):
            self.inputs.fill([Span([0] * 2**power, 0, 0, self.table)], [0])
            self.recordings.run()

    def run(self, chunk: TextChunk) -> Tensor:
        request, switch = chunk.texts.request, self.rotary_switch
        tokens = request.tokens[chunk.tokens].tolist()
        position = chunk.tokens.start - chunk.texts.starts[chunk.start]
        offset = switch if switch and request.lengths[chunk.start] > switch else 0
        self.inputs.fill([Span(tokens, position, offset, self.table)], [len(tokens) - 1])
        return self.recordings.run()


class PoolingEngine:
    def __init__(self, loaded: LoadedModel, pipelined: bool | None = None):
        """`pipelined` means staged inputs, padded recordings and two steps in flight, as on a GPU."""
        config, _, model, length = loaded
        head, kernels, types = model.spec.head, model.kernels, model.spec.stack.token_types
        assert isinstance(head, PoolingSpec)
        self.head, self.device, self.rotary_switch = head, kernels.device, model.spec.rotary_switch
        self.pipelined = self.device.type == "cuda" if pipelined is None else pipelined
        self.last_token_type = types.matrices[0].bands[0].shape[0] - 1 if types else 0
        step_tokens = budget.step_tokens(config, self.device)
        causal = all(part.mask == "causal" for part in find(model.spec, AttentionSpec))
        self.long_texts: LongTexts | None = None
        if causal and head.modes == ("last",) and length > step_tokens:
            self.long_texts = LongTexts(loaded, step_tokens, self.pipelined)
            length = self.long_texts.max_model_len
        self.ready = Ready(
            length,
            model.spec.vocab_size,
            PAGE_SIZE,
            0,
            loaded.description,
            head.task,
            head.output_size,
            head.normalized,
        )
        max_texts = min(config.max_num_seqs, step_tokens)
        self.scheduler = TextScheduler(step_tokens, max_texts, splits=self.long_texts is not None)
        rows = step_tokens if self.long_texts else max(step_tokens, length)
        self.inputs = Inputs(Layout([], [], length, max_texts, rows), self.device, self.pipelined)
        self.recordings = Recordings(kernels, self.inputs, partial(model.pool, caches={}), max_texts)
        if self.device.type == "cuda":
            for power in range(rows.bit_length() + 1):
                for texts in {1, 2 ** (power // 2), 2**power}:
                    self._warm_up(2**power, texts)
        if not config.enforce_eager:
            self.recordings.record(rows)
        if kernels.replays_any_rows:
            self._warm_up(step_tokens, 32)
        self.vectors: dict[Texts, np.ndarray] = {}
        self.in_flight: PoolingStep | None = None

    @property
    def busy(self) -> bool:
        return bool(self.vectors or self.in_flight)

    def add(self, request: PoolRequest) -> None:
        texts = self.scheduler.add(request)
        self.vectors[texts] = np.empty((len(request.lengths), self.head.output_size), np.float32)

    def abort(self, ids: Iterable[int]) -> None:
        aborted = set(ids)
        for texts in [texts for texts in self.vectors if texts.request.id in aborted]:
            self.scheduler.remove(texts)
            del self.vectors[texts]

    def step(self) -> Update:
        chunks = self.scheduler.schedule()
        step = self._launch(chunks) if chunks else None
        if self.pipelined:
            step, self.in_flight = self.in_flight, step
        pooled = self._finish(step) if step else ()
        running = self.inputs.sequences if self.in_flight else 0
        return Update([], Stats(running, self.scheduler.waiting), pooled)

    def _launch(self, chunks: list[TextChunk]) -> PoolingStep:
        first = chunks[0]
        if self.long_texts and first.texts.request.lengths[first.start] > self.scheduler.step_tokens:
            return PoolingStep(chunks, download(self.long_texts.run(first)), fence(self.device))
        tokens, types, lengths, named = map(np.concatenate, zip(*map(self._arrays, chunks), strict=True))
        self.inputs.fill_texts(
            tokens, types.clip(0, self.last_token_type), lengths, named, self.rotary_switch
        )
        return PoolingStep(chunks, download(self.recordings.run()), fence(self.device))

    def _arrays(self, chunk: TextChunk) -> tuple[np.ndarray, ...]:
        request, rows = chunk.texts.request, chunk.tokens
        tokens, lengths = request.tokens[rows], request.lengths[chunk.start : chunk.end]
        types = np.zeros_like(tokens) if request.token_types is None else request.token_types[rows]
        first = 0 if self.head.pools_prompt else request.prompt_length
        named = lengths - 1 if self.head.modes == ("last",) else np.minimum(first, lengths - 1)
        return tokens, types, lengths, named

    def _finish(self, step: PoolingStep) -> tuple[Pooled, ...]:
        step.wait()
        vectors, pooled = step.vectors.float().numpy(), []
        for texts, start, end, _ in step.chunks:
            if texts in self.vectors:
                self.vectors[texts][start:end] = vectors[: end - start]
                if end == len(texts.request.lengths):
                    pooled.append(Pooled(texts.request.id, self.vectors.pop(texts), texts.queue_seconds))
            vectors = vectors[end - start :]
        return tuple(pooled)

    def _warm_up(self, rows: int, texts: int) -> None:
        rows = min(rows, self.inputs.max_rows)
        texts = min(texts, rows, self.inputs.max_sequences)
        lengths = np.full(texts, min(rows // texts, self.ready.max_model_len))
        zeros = np.zeros(lengths.sum(), np.int32)
        self.inputs.fill_texts(zeros, zeros, lengths, zeros[:texts], self.rotary_switch)
        self.recordings.run()
