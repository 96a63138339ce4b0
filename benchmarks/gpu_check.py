"""Proves the GPU path on this machine's card, row by row. Needs no install, network or weights."""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 460  # whatever has not finished by then fails, so that the check ends within eight minutes
STAGE_SECONDS = 200
VERDICTS = {True: "ok", False: "FAILED", None: ""}

Row = tuple[str, str, bool | None]  # what, its result, and whether it passed; None for a measurement
Stage = Callable[[], Iterable[Row]]


def report(stage: Stage, pipe: Connection) -> None:
    try:
        for row in stage():
            pipe.send(row)
    except Exception as error:
        traceback.print_exc()
        pipe.send(("stopped by", f"{type(error).__name__}: {error}".splitlines()[0][:200], False))


def run(
    stages: dict[str, Stage], workers: int, deadline: float, start_method: str
) -> Iterator[tuple[str, Row]]:
    """Each stage has a process of its own, because a fault on the device ruins the process that it hits."""
    context = multiprocessing.get_context(start_method)
    waiting, running = list(stages), {}
    while waiting or running:
        while waiting and len(running) < workers:
            name = waiting.pop(0)
            if time.monotonic() > deadline:
                yield name, ("not run", "out of time", False)
                continue
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=report, args=(stages[name], sender))
            process.start()
            sender.close()
            running[receiver] = name, process, min(time.monotonic() + STAGE_SECONDS, deadline)
        ready = wait(list(running), timeout=1) if running else []
        for receiver, (name, process, limit) in list(running.items()):
            if receiver in ready:
                try:
                    yield name, receiver.recv()
                except EOFError:
                    process.join()
                    del running[receiver]
                    if process.exitcode:
                        late = time.monotonic() > limit
                        cause = "the time limit" if late else f"exit status {process.exitcode}"
                        yield name, ("stopped by", cause, False)
            elif time.monotonic() > limit:
                process.kill()


def rounds() -> list[tuple[dict[str, Callable[[bool], Iterable[Row]]], int]]:
    """The stages in order of worth, and how many may share the card. Timed ones get it to themselves."""
    import gpu_accuracy
    import gpu_speed

    return [
        (gpu_accuracy.FIRST_STAGES, 1),
        (gpu_speed.FIRST_STAGES, 1),
        (gpu_accuracy.STAGES, min(os.cpu_count() or 1, 12)),
        (gpu_speed.STAGES, 1),
    ]


def write(saved: TextIO, line: str) -> None:
    for stream in saved, sys.stdout:
        print(line, file=stream, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run every stage tiny, on the CPU")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the stages whose names contain this")
    parser.add_argument("--output", type=Path, default="gpu_check.md", help="the file that rows are added to")
    arguments, started = parser.parse_args(), time.monotonic()
    rehearse = arguments.rehearse
    os.environ |= {
        "HF_HUB_OFFLINE": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    if rehearse:  # Triton and torch read these on import
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

    sys.path[1:1] = [str(ROOT), str(ROOT / "tests"), str(ROOT / "tests/kernels")]
    import torch
    import transformers
    import triton

    if not rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. With --rehearse the stages run tiny on the CPU.")
    chosen = [
        (
            {name: partial(stage, rehearse) for name, stage in stages.items() if arguments.only in name},
            workers,
        )
        for stages, workers in rounds()
    ]
    if not any(stages for stages, _ in chosen):
        sys.exit(f"No stage has {arguments.only!r} in its name.")

    place = "Rehearsal on the CPU, whose speeds mean nothing" if rehearse else torch.cuda.get_device_name()
    versions = ", ".join(
        f"{library.__name__} {library.__version__}" for library in (torch, triton, transformers)
    )
    start_method, failed = "fork" if rehearse else "spawn", False  # CUDA does not survive a fork
    with arguments.output.open("a") as saved:
        write(saved, f"\n{place}; {versions}\n\n| Second | Stage | What | Result | Verdict |\n{'|---' * 5}|")
        for stages, workers in chosen:
            for name, (what, result, ok) in run(stages, workers, started + SECONDS, start_method):
                write(
                    saved,
                    f"| {time.monotonic() - started:.0f} | {name} | {what} | {result} | {VERDICTS[ok]} |",
                )
                failed |= ok is False
    sys.exit(failed)


if __name__ == "__main__":
    main()
