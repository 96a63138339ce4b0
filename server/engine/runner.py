"""Launches a step's chunks on the model, and reads the results once they are there."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from tailrace.kernels.interface import Scores
from tailrace.server.engine.inputs import Span
from tailrace.server.engine.model import Model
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


class Runner:
    def __init__(self, model: Model, sampler: Sampler, shared_group: int, ranks: Ranks):
        self.model, self.sampler, self.ranks = model, sampler, ranks
        self.device = model.kernels.device
        self.shared_group = shared_group
        self.sampled: Tensor  # the last step's tokens, on the device

    def launch(self, step: Step) -> Tensor | None:
        """Returns the logits of the step's picks. The host need not have seen the last step's tokens."""
        chunks, picks = step.chunks, step.picks
        chunks.sort(key=self._leading_pages)
        spans, rows, carried, scoring = [], [], [], []
        row = 0
        for chunk in chunks:
            state, drafts = chunk.sequence, chunk.drafts
            tokens = state.tokens[chunk.start : chunk.end]
            if chunk.scored:
                scoring.append((chunk, row))
            row += chunk.end - chunk.start
            if chunk.end > len(state.tokens):
                carried.append((row - 1, state.sampled_row))
                tokens.append(0)
            spans.append(Span(tokens + drafts, chunk.start, state.rotary_offset, state.table))
            if chunk.samples:
                state.sampled_row = len(picks)
                for count in range(len(drafts) + 1):
                    rows.append(row - 1 + count)
                    picks.append(Pick(state, chunk.end + count, drafts[:count]))
            row += len(drafts)

        inputs = self.model.inputs
        inputs.fill(spans)
        if carried:
            targets, sources = upload(np.array(carried).T, self.device)
            inputs.tokens[targets] = self.sampled[sources]
        self.ranks.announce(spans, inputs.tokens if carried else None)
        self.model.forward()

        step.prompt_scores = [scores for chunk, row in scoring for scores in self._score_prompt(chunk, row)]
        return self.model.logits(rows) if picks else None

    def sample(self, step: Step, logits: Tensor | None) -> None:
        """Needs the last step's tokens, for penalties and masks."""
        if logits is not None:
            self.sampled = self.sampler.sample(logits, step.picks)
            step.tokens = download(self.sampled)
            if tops := [top for chunk in step.chunks if (top := chunk.sequence.request.logprobs) is not None]:
                step.scores = self._score(logits, self.sampled, max(tops))
        step.wait = fence(self.device)

    def draft(self, model: Model, depths: list[tuple[Chunk[RequestState], int]]) -> None:
        """Lets a copy of the model sample ahead. Verification overwrites all that it caches."""
        depths.sort(key=lambda entry: self._leading_pages(entry[0]))
        while chunks := [chunk for chunk, depth in depths if len(chunk.drafts) < depth]:
            spans, picks = [], []
            for chunk in chunks:
                state, position = chunk.sequence, chunk.end + len(chunk.drafts)
                last = (chunk.drafts or state.tokens)[-1:]
                spans.append(Span(last, position - 1, state.rotary_offset, state.table))
                picks.append(Pick(state, position, chunk.drafts))
            model.inputs.fill(spans)
            model.forward()
            tokens = self.sampler.sample(model.logits(range(len(chunks))), picks).tolist()
            for chunk, token in zip(chunks, tokens, strict=True):
                chunk.drafts.append(token)

    def _leading_pages(self, chunk: Chunk[RequestState]) -> bytes:
        """Sorting by this makes neighbours of sequences that share pages."""
        return chunk.sequence.table[self.shared_group, : chunk.sequence.reserved].tobytes()

    def _score_prompt(self, chunk: Chunk[RequestState], first_row: int) -> list[tuple[RequestState, Scores]]:
        state, results = chunk.sequence, []
        for start in chunk.scored[:: self.model.logit_rows]:
            end = min(start + self.model.logit_rows, chunk.scored.stop)
            logits = self.model.logits(range(first_row + start - chunk.start, first_row + end - chunk.start))
            targets = upload(np.array(state.tokens[start + 1 : end + 1], np.int32), self.device)
            results.append((state, self._score(logits, targets, state.request.logprobs or 0)))
        return results

    def _score(self, logits: Tensor, tokens: Tensor, top: int) -> Scores:
        top = min(max(top, 1), logits.shape[1])
        return Scores(*map(download, self.model.kernels.score(logits, tokens, top)))
