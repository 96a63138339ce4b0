"""Runs a task on all threads now, or adds it to the program that is being recorded."""

from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cpu.memory import Arena, Workspace
from tailrace.kernels.cpu.native import Native
from tailrace.kernels.cpu.program import Grid, Program, Team


class Launcher:
    def __init__(self, threads: int):
        self.team = Team(threads)
        self.arena = Arena()
        self.recording: tuple[Program, Workspace] | None = None
        self.by_rows = Grid(block_rows=16, blocks=threads)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return (
            self.recording[1].empty(*shape, dtype=dtype)
            if self.recording
            else torch.empty(shape, dtype=dtype)
        )

    def launch(self, task: Native, grid: Grid, live: int, scratch: int = 0, /, **arguments: Any) -> None:
        """Adds a stage to the recording, or else runs it now on `live` rows."""
        self.team.reserve(scratch)
        if self.recording:
            program, workspace = self.recording
            held = {
                name: workspace.hold(value) for name, value in arguments.items() if isinstance(value, Tensor)
            }
            program.add(task, grid, arguments | held)
        else:
            program = Program(self.team)
            program.add(task, grid, arguments)
            program.run(live)

    def map_rows(self, task: Native, rows: int, width: int, /, **arguments: Any) -> Tensor:
        out = self.empty(rows, width)
        self.launch(task, self.by_rows, rows, out=out, width=width, **arguments)
        return out
