"""The step loop of embedders and classifiers. A text is computed whole, in one step, and leaves no cache."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tailrace.kernels.interface import PAGE_SIZE
from tailrace.models.spec import PoolingSpec
from tailrace.server.engine.inputs import Inputs
from tailrace.server.engine.recordings import Recordings
from tailrace.server.engine.startup import budget
from tailrace.server.engine.startup.loading import LoadedModel
from tailrace.server.engine.transfer import download, fence
from tailrace.server.messages import Pooled, PoolRequest, Ready, Stats, Update
from tailrace.server.scheduler.layout import Layout
from tailrace.server.scheduler.texts import TextChunk, Texts, TextScheduler


class PoolingStep(NamedTuple):
    chunks: list[TextChunk]
    vectors: Tensor  # on the host, once `wait` returns
    wait: Callable[[], None]


class PoolingEngine:
    def __init__(self, loaded: LoadedModel, pipelined: bool | None = None):
        """`pipelined` means staged inputs, padded recordings and two steps in flight, as on a GPU."""
        config, _, model, length = loaded
        head, kernels, types = model.spec.head, model.kernels, model.spec.stack.token_types
        assert isinstance(head, PoolingSpec)
        self.head, self.device, self.rotary_switch = head, kernels.device, model.spec.rotary_switch
        self.pipelined = self.device.type == "cuda" if pipelined is None else pipelined
        self.last_token_type = types.matrices[0].bands[0].shape[0] - 1 if types else 0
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
        step_tokens = budget.step_tokens(config, self.device)
        self.scheduler = TextScheduler(step_tokens, min(config.max_num_seqs, step_tokens))
        layout = Layout([], [], length, self.scheduler.max_texts, max(step_tokens, length))
        self.inputs = Inputs(layout, self.device, self.pipelined)
        self.recordings = Recordings(kernels, self.inputs, model.pool, layout.max_sequences)
        if self.device.type == "cuda":
            for power in range(layout.step_tokens.bit_length() + 1):
                for texts in {1, 2 ** (power // 2), 2**power}:
                    self._warm_up(2**power, texts)
        if not config.enforce_eager:
            self.recordings.record(max(length, step_tokens))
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
        tokens, types, lengths, named = map(np.concatenate, zip(*map(self._arrays, chunks), strict=True))
        self.inputs.fill_texts(
            tokens, types.clip(0, self.last_token_type), lengths, named, self.rotary_switch
        )
        return PoolingStep(chunks, download(self.recordings.run()), fence(self.device))

    def _arrays(self, chunk: TextChunk) -> tuple[np.ndarray, ...]:
        request, rows = chunk.texts.request, chunk.rows
        tokens, lengths = request.tokens[rows], request.lengths[chunk.start : chunk.end]
        types = np.zeros_like(tokens) if request.token_types is None else request.token_types[rows]
        first = 0 if self.head.pools_prompt else request.prompt_length
        named = lengths - 1 if self.head.modes == ("last",) else np.minimum(first, lengths - 1)
        return tokens, types, lengths, named

    def _finish(self, step: PoolingStep) -> tuple[Pooled, ...]:
        step.wait()
        vectors, pooled = step.vectors.float().numpy(), []
        for texts, start, end in step.chunks:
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
