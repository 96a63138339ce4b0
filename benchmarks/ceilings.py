"""What this CPU can do at best: memory reads per second, and arithmetic with all operands in cache."""

import time
from collections.abc import Callable

import psutil
import torch

from tailrace.kernels.cpu.formats import FLOAT_FORMATS, PANEL, packed_format
from tailrace.kernels.cpu.matmul import PREFETCH_DISTANCE
from tailrace.kernels.cpu.memory import Arena
from tailrace.kernels.cpu.native import Address, Floats, Native, floats_at, ints_at
from tailrace.kernels.cpu.program import Grid, Program, Team
from tailrace.kernels.cpu.tile import TILE_ROWS, prefetch, run_tile, tile_for, tile_rows, widened
from tailrace.kernels.cpu.vector import LANES, load, splat, store
from tailrace.kernels.interface.quantize import quantize

THREADS = len(psutil.Process().cpu_affinity())
SEGMENTS, REPEATS = 8, 4000


@Native
def read(first: int, end: int, column: int, scratch: Address, x: Floats, size: int, streams: int) -> None:
    sums, length = splat(0.0), size // streams
    for start in range(first * size, first * size + length, LANES):
        part = splat(0.0)
        for stream in range(streams):
            prefetch(x + start + stream * length + PREFETCH_DISTANCE // 4)
            part += load(x + start + stream * length)
        sums += part
    store(floats_at(scratch), sums)


@Native
def multiply(
    first: int, end: int, column: int, scratch: Address, tile: Address, rows: int, x: Address, stride: int
) -> None:
    none, out = ints_at(0), floats_at(scratch)
    for _ in range(REPEATS):
        run_tile(tile, rows, SEGMENTS, x, stride, (x, stride, none), (x, 0, none), 0, out, PANEL, 0)


def best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def time_task(task: Native, tasks: int, **arguments: object) -> float:
    program = Program(Team(THREADS))
    program.team.reserve(4 * TILE_ROWS * PANEL)
    program.add(task, Grid(1), arguments)
    return best_seconds(lambda: program.run(tasks))


def read_bandwidth() -> float:
    """Bytes per second, for the best number of streams per thread."""
    x = Arena().zeros(256, 1 << 20, dtype=torch.float32).fill_(1)
    return x.nbytes / min(time_task(read, len(x), x=x, size=x.shape[1], streams=n) for n in (1, 2, 4, 8))


def matmul_ceiling(dtype: torch.dtype) -> float:
    """Operations per second of the register tile, with both operands in the first-level cache."""
    int8 = packed_format(quantize(torch.ones(1, 1), "int8").scheme, True, torch.float32)
    form = int8 if dtype == torch.int8 else widened(FLOAT_FORMATS[dtype])
    x, tasks = Arena().zeros(SEGMENTS, form.segment_bytes).fill_(0), 8 * THREADS
    seconds = time_task(
        multiply, tasks, tile=tile_for(form).address, rows=tile_rows(form), x=x, stride=form.segment_bytes
    )
    return 2 * tasks * REPEATS * SEGMENTS * tile_rows(form) * PANEL * form.depth / seconds


if __name__ == "__main__":
    print(f"memory reads  {read_bandwidth() / 1e9:6.1f} GB/s")
    for kind in (torch.bfloat16, torch.float32, torch.int8):
        print(f"{kind!s:14}{matmul_ceiling(kind) / 1e9:6.0f} GFLOP/s")
