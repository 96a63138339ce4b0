"""Launches a step's chunks on the model, and reads the results once they are there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from tailrace.kernels.interface import Scores
from tailrace.server.engine.executor import Executor, Logits
from tailrace.server.engine.inputs import Span
from tailrace.server.engine.processes.ranks import Ranks
from tailrace.server.engine.request_state import RequestState
from tailrace.server.engine.sampling.sampler import Pick, Sampler
from tailrace.server.engine.speculation.controller import Source
from tailrace.server.engine.transfer import download, fence, upload
from tailrace.server.messages import Logprobs
from tailrace.server.scheduler.sequence import Chunk


@dataclass(slots=True)
class Step:
    """Its tensors are on the host, and hold their values once `wait` returns."""

    chunks: list[Chunk[RequestState]]
    started: float
    work: float  # without drafts
    source: Source | None = None  # of its drafts
    picks: list[Pick] = field(default_factory=list)  # one per sampling chunk and per draft
    tokens: Tensor | None = None  # one per pick
    scores: Scores | None = None
    prompt_scores: list[tuple[RequestState, Scores]] = field(default_factory=list)
    wait: Callable[[], None] = field(init=False)

    @property
    def decodes(self) -> bool:
        return all(chunk.decodes for chunk in self.chunks)


class ScoreReader:
    def __init__(self, scores: Scores):
        self.chosen, self.ids, self.values = (tensor.tolist() for tensor in scores)

    def read(self, rows: range, top: int) -> tuple[Logprobs, ...]:
        return tuple(
            Logprobs(self.chosen[row], tuple(zip(self.ids[row][:top], self.values[row], strict=False)))
            for row in rows
        )


def span(state: RequestState, tokens: list[int], start: int) -> Span:
    request = state.request
    return Span(tokens, start, state.rotary_offset, state.table, len(request.encoder_prompt), request.adapter)


class Runner:
    def __init__(self, executor: Executor, ranks: Ranks):
        self.executor, self.ranks, self.kernels = executor, ranks, executor.kernels
        self.device = self.kernels.device
        self.sampler = Sampler(
            self.kernels, executor.model.spec.vocab_size, executor.logit_rows, executor.inputs.staged
        )
        if executor.decoder.result is not None:
            self.sampler.record(executor.decoder.result)
        groups = enumerate(executor.layout.groups)
        self.shared_group = next((index for index, group in groups if group.kind == "full"), 0)
        self.sampled: Tensor  # the last step's tokens, on the device

    def launch(self, step: Step) -> Tensor | None:
        """Returns the logits of the step's picks. The host need not have seen the last step's tokens."""
        chunks, picks = step.chunks, step.picks
        chunks.sort(key=self._batch_order)
        self._encode([chunk.sequence for chunk in chunks if chunk.encodes])
        spans, picked_rows, carried = [], [], []
        scored_rows: list[int] = []
        row = 0
        for chunk in chunks:
            state, drafts = chunk.sequence, chunk.drafts
            tokens = state.tokens[chunk.start : chunk.end]
            if chunk.scored:
                scored_rows += [row + position - chunk.start for position in chunk.scored]
            row += chunk.end - chunk.start
            if chunk.end > len(state.tokens):
                carried.append((row - 1, state.sampled_row))
                tokens.append(0)
            spans.append(span(state, tokens + drafts, chunk.start))
            if chunk.samples:
                state.sampled_row = len(picks)
                for count in range(len(drafts) + 1):
                    picked_rows.append(row - 1 + count)
                    picks.append(Pick(state, chunk.end + count, drafts[:count]))
            row += len(drafts)

        inputs, outputs = self.executor.inputs, picked_rows + scored_rows
        inputs.fill(spans, outputs)
        if carried:
            targets, sources = upload(np.array(carried).T, self.device)
            inputs.tokens[targets] = self.sampled[sources]
        self.ranks.announce(spans, outputs, inputs.tokens if carried else None)
        logits = self.executor.forward()
        if scored_rows:
            step.prompt_scores = list(self._score_prompts(chunks, logits, first=len(picks)))
        return logits(slice(len(picks))) if picks else None

    def sample(self, step: Step, logits: Tensor | None) -> None:
        """Needs the last step's tokens, for penalties and masks."""
        if logits is not None:
            self.sampled = self.sampler.sample(logits, step.picks)
            step.tokens = download(self.sampled)
            if tops := [top for chunk in step.chunks if (top := chunk.sequence.request.logprobs) is not None]:
                step.scores = self._score(logits, self.sampled, max(tops))
        step.wait = fence(self.device)

    def draft(self, executor: Executor, depths: list[tuple[Chunk[RequestState], int]]) -> None:
        """Lets the draft model sample ahead. Verification overwrites all that it caches."""
        depths.sort(key=lambda entry: self._batch_order(entry[0]))
        while chunks := [chunk for chunk, depth in depths if len(chunk.drafts) < depth]:
            spans, picks = [], []
            for chunk in chunks:
                state, position = chunk.sequence, chunk.end + len(chunk.drafts)
                last = (chunk.drafts or state.tokens)[-1:]
                spans.append(span(state, last, position - 1))
                picks.append(Pick(state, position, chunk.drafts))
            executor.inputs.fill(spans, range(len(spans)))
            tokens = self.sampler.sample(executor.forward()(slice(len(spans))), picks).tolist()
            for chunk, token in zip(chunks, tokens, strict=True):
                chunk.drafts.append(token)

    def _encode(self, states: list[RequestState]) -> None:
        if states and (encoder := self.executor.encoder):
            spans = [span(state, list(state.request.encoder_prompt), 0) for state in states]
            encoder.inputs.fill(spans)
            self.ranks.announce(spans, outputs=None)
            encoder.run()

    def _batch_order(self, chunk: Chunk[RequestState]) -> tuple[int, bytes]:
        """Sorting by this makes neighbours of sequences that share an adapter, and pages."""
        state = chunk.sequence
        return state.request.adapter, state.table[self.shared_group, : state.reserved].tobytes()

    def _score_prompts(
        self, chunks: list[Chunk[RequestState]], logits: Logits, first: int
    ) -> Iterator[tuple[RequestState, Scores]]:
        """`first` is the step's first output that scores a prompt."""
        for chunk in chunks:
            state, most = chunk.sequence, self.executor.logit_rows
            for start in chunk.scored[::most]:
                count = min(most, chunk.scored.stop - start)
                targets = upload(np.array(state.tokens[start + 1 : start + 1 + count], np.int32), self.device)
                yield (
                    state,
                    self._score(logits(slice(first, first + count)), targets, state.request.logprobs or 0),
                )
                first += count

    def _score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        top = min(max(top, 1), logits.shape[1])
        return Scores(*map(download, self.kernels.score(logits, tokens, top)))
