"""The static buffers that every step's batch is written into."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from tailrace.kernels.interface import PAGE_SIZE, Batch
from tailrace.server.engine.transfer import Mirror
from tailrace.server.scheduler.layout import Layout

# The lines of one buffer, so that one copy moves them all. The first five have a value for each row.
TOKENS, POSITIONS, ROTARY_ROWS, SEQUENCES, ADAPTERS, STARTS, OUTPUTS, SOURCE_LENGTHS, TOKEN_TYPES = range(9)
PADDING = np.array([[0], [0], [0], [-1], [0]], np.int32)


class Span(NamedTuple):
    """One sequence's rows in a step."""

    tokens: list[int]
    start: int
    rotary_offset: int
    table: np.ndarray  # [groups, pages]
    source_length: int = 0  # of the encoder's prompt
    adapter: int = 0

    @property
    def pages(self) -> int:
        """How many entries of its table the step may read."""
        return ceil(max(self.start + len(self.tokens), self.source_length) / PAGE_SIZE)


class Inputs:
    """Everything past the live rows and sequences is kept as padding, so any larger batch is valid too."""

    def __init__(self, layout: Layout, device: torch.device, staged: bool):
        self.max_rows, self.max_sequences, self.staged = layout.step_tokens, layout.max_sequences, staged
        self.fields = Mirror((TOKEN_TYPES + 1, self.max_rows + 1), device, staged)
        self.fields.array[:STARTS] = PADDING
        self.fields.push()
        pages = ceil(layout.max_model_len / PAGE_SIZE)
        self.tables = Mirror((len(layout.groups), self.max_sequences, pages), device, staged)
        self.tokens = self.fields.tensor[TOKENS]
        self.rows = self.sequences = self.outputs = self.pages = self.longest_query = 0

    def fill(self, spans: list[Span], outputs: Sequence[int] = ()) -> None:
        """`outputs` are the rows whose results are wanted."""
        tokens: list[int] = []
        positions: list[int] = []
        rotary_rows: list[int] = []
        sequences: list[int] = []
        adapters: list[int] = []
        starts, widest, longest = [], 0, 0
        fields, tables = self.fields.array, self.tables.array
        tables[:, : self.sequences, : self.pages] = 0
        for index, span in enumerate(spans):
            new, start, offset, table, _, adapter = span
            end, pages = start + len(new), span.pages
            starts.append(len(tokens))
            tokens += new
            positions += range(start, end)
            rotary_rows += range(offset + start, offset + end)
            sequences += [index] * len(new)
            adapters += [adapter] * len(new)
            tables[:, index, :pages] = table[:, :pages]
            widest, longest = max(widest, pages), max(longest, len(new))

        fields[:STARTS, : len(tokens)] = tokens, positions, rotary_rows, sequences, adapters
        fields[SOURCE_LENGTHS, : len(spans)] = [span.source_length for span in spans]
        self.tables.push(np.s_[:, : max(len(spans), self.sequences), : max(widest, self.pages)])
        self.pages = widest
        self._finish(len(tokens), starts, outputs, longest)

    def fill_texts(
        self,
        tokens: np.ndarray,
        token_types: np.ndarray,
        lengths: np.ndarray,
        named: np.ndarray,
        rotary_switch: int | None,
    ) -> None:
        """Whole texts, end to end, which need no pages. Each has one output: the position that is `named`."""
        fields, rows, starts = self.fields.array, len(tokens), lengths.cumsum() - lengths
        fields[TOKENS, :rows], fields[TOKEN_TYPES, :rows] = tokens, token_types
        fields[POSITIONS : ROTARY_ROWS + 1, :rows] = np.arange(rows) - starts.repeat(lengths)
        if rotary_switch:
            fields[ROTARY_ROWS, :rows] += (rotary_switch * (lengths > rotary_switch)).repeat(lengths)
        fields[SEQUENCES, :rows] = np.arange(len(lengths)).repeat(lengths)
        self._finish(rows, starts, starts + named, int(lengths.max()))

    def batch(self, rows: int, sequences: int, longest_query: int, outputs: int = 0) -> Batch:
        fields = self.fields.tensor
        tokens, positions, rotary_rows, owners, adapters = fields[:STARTS, :rows]
        return Batch(
            tokens,
            positions,
            rotary_rows,
            owners,
            fields[STARTS, : sequences + 1],
            self.tables.tensor,
            longest_query,
            source_lengths=fields[SOURCE_LENGTHS, :sequences],
            outputs=fields[OUTPUTS, : max(outputs, 1)],  # no operation takes an empty tensor
            token_types=fields[TOKEN_TYPES, :rows],
            adapters=adapters,
        )

    def live_batch(self) -> Batch:
        return self.batch(self.rows, self.sequences, self.longest_query, self.outputs)

    def _finish(
        self, rows: int, starts: Sequence[int] | np.ndarray, outputs: Sequence[int] | np.ndarray, longest: int
    ) -> None:
        fields = self.fields.array
        fields[:STARTS, rows : self.rows] = PADDING
        fields[STARTS, : len(starts)] = starts
        fields[STARTS, len(starts) : self.max_sequences + 1] = rows
        fields[OUTPUTS, : len(outputs)] = outputs
        fields[OUTPUTS, len(outputs) :] = max(rows - 1, 0)  # so that a padding text pools one row at most
        self.fields.push()
        self.rows, self.sequences, self.outputs, self.longest_query = rows, len(starts), len(outputs), longest
