"""The static buffers that every step's batch is written into."""

from typing import NamedTuple

import numpy as np
import torch

from tailrace.kernels.interface import PAGE_SIZE, Batch
from tailrace.server.engine.transfer import Mirror
from tailrace.server.scheduler.layout import Layout

PADDING = np.array([[0], [0], [0], [-1]], np.int32)  # token, position, rotary row, sequence


class Span(NamedTuple):
    """One sequence's rows in a step."""

    tokens: list[int]
    start: int
    rotary_offset: int
    table: np.ndarray  # [groups, pages]


class Inputs:
    """Everything past the live rows and sequences is kept as padding, so any larger batch is valid too."""

    def __init__(self, layout: Layout, device: torch.device, staged: bool):
        self.max_rows, self.max_sequences = layout.step_tokens, layout.max_sequences
        # The four values of each row, then the starts, so that one copy moves them all.
        self.fields = Mirror((5, self.max_rows + 1), device, staged)
        self.fields.array[:4] = PADDING
        self.fields.push()
        pages = -(-layout.max_model_len // PAGE_SIZE)
        self.tables = Mirror((len(layout.groups), self.max_sequences, pages), device, staged)
        self.tokens = self.fields.tensor[0]
        self.rows = self.sequences = self.pages = self.longest_query = 0

    def fill(self, spans: list[Span]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        rotary_rows: list[int] = []
        sequences: list[int] = []
        starts, widest, longest = [], 0, 0
        tables = self.tables.array
        tables[:, : self.sequences, : self.pages] = 0
        for index, (new, start, offset, table) in enumerate(spans):
            end = start + len(new)
            starts.append(len(tokens))
            tokens += new
            positions += range(start, end)
            rotary_rows += range(offset + start, offset + end)
            sequences += [index] * len(new)
            pages = -(-end // PAGE_SIZE)
            tables[:, index, :pages] = table[:, :pages]
            widest, longest = max(widest, pages), max(longest, len(new))

        fields, rows = self.fields.array, len(tokens)
        fields[:4, :rows] = tokens, positions, rotary_rows, sequences
        fields[:4, rows : self.rows] = PADDING
        fields[4, : len(spans)] = starts
        fields[4, len(spans) : self.max_sequences + 1] = rows
        self.fields.push(np.s_[:, : max(rows, self.rows, self.max_sequences + 1)])
        self.tables.push(np.s_[:, : max(len(spans), self.sequences), : max(widest, self.pages)])
        self.rows, self.sequences, self.pages, self.longest_query = rows, len(spans), widest, longest

    def batch(self, rows: int, sequences: int, longest_query: int) -> Batch:
        tokens, positions, rotary_rows, owners = self.fields.tensor[:4, :rows]
        starts = self.fields.tensor[4, : sequences + 1]
        return Batch(tokens, positions, rotary_rows, owners, starts, self.tables.tensor, longest_query)
