"""Records a step as a table of stages, which all threads then run in one native call.

A stage is a function and a grid of tasks: blocks of rows by columns. Each thread starts on its own
share of the grid and then helps with the others', so a thread that loses its core to the API process
holds up one task at most.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from torch import Tensor

from tailrace.kernels.cpu.native import (
    F32,
    FEATURES,
    I32,
    I64,
    Address,
    Longs,
    Native,
    call,
    call_address,
    inlined,
    primitive,
)
from tailrace.kernels.cpu.vector import ceiling_division

# A task is called as (first row, end row, column, scratch address, *its own parameters). The C
# conventions pass floats apart from integers and ignore surplus arguments, so one call fits all.
INTEGERS, REALS = 32, 4
PADDING = 16  # counters are this many words apart, so that no two share a cache line
SPINS = 2000


class Grid(NamedTuple):
    block_rows: int  # at most this many rows to a task
    blocks: int = 1  # at least this many blocks, if there are the rows
    columns: int = 1
    row_factor: int = 1  # the stage has this many rows for each of the step's
    row_limit: int = 1 << 40


BLOCK_ROWS, BLOCKS, COLUMNS, ROW_FACTOR, ROW_LIMIT, FUNCTION, ARGUMENTS = range(7)
STAGE = struct.Struct(f"{ARGUMENTS + INTEGERS}q{REALS}f")
STAGE_WORDS = STAGE.size // 8


@primitive
def run_task(builder: Any, stage: Longs, first: int, end: int, column: int, scratch: Address) -> None:
    words = [
        builder.load(builder.gep(stage, [I64(index)])) for index in range(FUNCTION, ARGUMENTS + INTEGERS)
    ]
    floats = builder.bitcast(builder.gep(stage, [I64(ARGUMENTS + INTEGERS)]), F32.as_pointer())
    reals = [builder.load(builder.gep(floats, [I64(index)])) for index in range(REALS)]
    call_address(builder, words[0], first, end, column, scratch, *words[1:], *reals)


@primitive
def fetch_add(builder: Any, counter: Longs, amount: int) -> int:
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


@primitive
def observe(builder: Any, counter: Longs) -> int:
    return builder.load_atomic(counter, "acquire", 8)


@primitive
def pause(builder: Any) -> None:
    if "sse2" in FEATURES:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive
def yield_core(builder: Any) -> None:
    call(builder, "sched_yield", I32)


@inlined
def run_stage(stage: Longs, counters: Longs, rows: int, thread: int, threads: int, scratch: Address) -> None:
    rows = min(rows * stage[ROW_FACTOR], stage[ROW_LIMIT])
    blocks = max(ceiling_division(rows, stage[BLOCK_ROWS]), min(rows, stage[BLOCKS]))
    columns = stage[COLUMNS]
    tasks, finished = blocks * columns, counters + threads * PADDING
    for turn in range(threads):
        if observe(finished) == tasks:
            return
        owner = (thread + turn) % threads
        start, end, count = (
            ceiling_division(tasks * owner, threads),
            ceiling_division(tasks * (owner + 1), threads),
            0,
        )
        while start < end:
            task = start + fetch_add(counters + owner * PADDING, 1)
            if task >= end:
                break
            block, column = task // columns, task % columns
            run_task(stage, rows * block // blocks, rows * (block + 1) // blocks, column, scratch)
            count += 1
        if count:
            fetch_add(finished, count)
    spins = 0
    while observe(finished) < tasks:
        spins += 1
        if spins < SPINS:
            pause()
        else:  # the thread we wait for may need this core
            yield_core()


@Native
def run_stages(
    stages: Longs, count: int, counters: Longs, rows: int, thread: int, threads: int, scratch: Address
) -> None:
    for index in range(count):
        own = counters + index * (threads + 1) * PADDING
        run_stage(stages + index * STAGE_WORDS, own, rows, thread, threads, scratch)


def serve(jobs: "SimpleQueue[Callable[[int], None] | None]", thread: int) -> None:
    while job := jobs.get():
        job(thread)
        del job


class Team:
    """The calling thread and its helpers, which sleep between calls."""

    def __init__(self, threads: int):
        self.threads = self.active = threads
        self.queues: list[SimpleQueue[Callable[[int], None] | None]] = [
            SimpleQueue() for _ in range(threads - 1)
        ]
        self.scratch = np.empty((threads, 0), np.uint8)
        self.entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(run_stages.address)
        for thread, jobs in enumerate(self.queues, 1):
            threading.Thread(target=serve, args=(jobs, thread), name="kernels", daemon=True).start()

    def __del__(self) -> None:
        for jobs in self.queues:
            jobs.put(None)

    def reserve(self, scratch_bytes: int) -> None:
        if scratch_bytes + 64 > self.scratch.shape[1]:
            self.scratch = np.empty((self.threads, scratch_bytes + 64), np.uint8)

    def run(self, stages: np.ndarray, rows: int) -> None:
        count = len(stages) // STAGE.size
        alone = count == 1 and rows == 1  # waking a thread would take longer
        threads = 1 if alone else self.active
        # Counters are new each time, so a helper that wakes late finds only finished stages.
        counters = np.zeros(count * (threads + 1) * PADDING, np.int64)
        entry, scratch = self.entry, self.scratch

        def job(thread: int) -> None:
            aligned = scratch[thread].ctypes.data + 63 & ~63
            entry(stages.ctypes.data, count, counters.ctypes.data, rows, thread, threads, aligned)

        for jobs in self.queues[: threads - 1]:
            jobs.put(job)
        job(0)


class StageRun(NamedTuple):
    python: Callable[[int], object] | None  # runs before the stages, and takes the number of rows
    stages: bytearray


class Program:
    def __init__(self, team: Team):
        self.team = team
        self.parts = [StageRun(None, bytearray())]
        self.held: list[Tensor] = []

    def add(self, task: Native, grid: Grid, arguments: dict[str, Any], at_start: bool = False) -> None:
        """A tensor passes as its address, and `NAME_stride` defaults to the row stride of tensor NAME."""
        integers: list[int] = []
        reals: list[float] = []
        for name, kind in zip(task.parameters[4:], task.signature.args[4:], strict=True):
            value = arguments[name] if name in arguments else arguments[name.removesuffix("_stride")]
            if isinstance(value, Tensor):
                self.held.append(value)
                value = value.data_ptr() if name in arguments else value.stride(0)
            (reals if kind == types.float32 else integers).append(value or 0)
        integers += [0] * (INTEGERS - len(integers))
        reals += [0] * (REALS - len(reals))
        stage = STAGE.pack(*grid, task.address, *integers, *reals)
        if at_start:
            self.parts[0].stages[:0] = stage
        else:
            self.parts[-1].stages.extend(stage)

    def call_back(self, function: Callable[[int], object]) -> None:
        self.parts.append(StageRun(function, bytearray()))

    def run(self, rows: int) -> None:
        for python, stages in self.parts:
            if python:
                python(rows)
            self.team.run(np.frombuffer(stages, np.uint8), rows)
