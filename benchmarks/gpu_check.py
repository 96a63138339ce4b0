"""Proves the GPU path on this machine's card and prints one table. Needs no install, network or weights."""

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

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 460  # whatever has not finished by then fails, so that the table comes within eight minutes
STAGE_SECONDS = 200

Row = tuple[str, str, bool | None]  # what, its result, and whether it passed; None for a measurement
Stage = Callable[[], Iterable[Row]]


def report(stage: Stage, pipe: Connection) -> None:
    try:
        for row in stage():
            pipe.send(row)
    except Exception as error:
        traceback.print_exc()
        pipe.send(("stopped by", f"{type(error).__name__}: {error}".splitlines()[0][:200], False))


def run(stages: dict[str, Stage], workers: int, deadline: float, start_method: str) -> dict[str, list[Row]]:
    """Each stage has a process of its own, because a fault on the device ruins the process that it hits."""
    context = multiprocessing.get_context(start_method)
    rows: dict[str, list[Row]] = {name: [] for name in stages}
    waiting, running = list(stages), {}
    while waiting or running:
        while waiting and len(running) < workers:
            name = waiting.pop(0)
            if time.monotonic() > deadline:
                rows[name].append(("not run", "out of time", False))
                continue
            print(f"Running: {name}", file=sys.stderr, flush=True)
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=report, args=(stages[name], sender))
            process.start()
            sender.close()
            running[receiver] = name, process, min(time.monotonic() + STAGE_SECONDS, deadline)
        ready = wait(list(running), timeout=1) if running else []
        for receiver, (name, process, limit) in list(running.items()):
            if receiver in ready:
                try:
                    rows[name].append(receiver.recv())
                except EOFError:
                    process.join()
                    del running[receiver]
                    if process.exitcode:
                        cause = (
                            "the time limit"
                            if time.monotonic() > limit
                            else f"exit status {process.exitcode}"
                        )
                        rows[name].append(("stopped by", cause, False))
            elif time.monotonic() > limit:
                process.kill()
    return rows


def table(results: dict[str, list[Row]]) -> Iterator[str]:
    verdicts = {True: "ok", False: "FAILED", None: ""}
    lines = [("Stage", "What", "Result", "Verdict")]
    lines += [
        (name, what, result, verdicts[ok]) for name, rows in results.items() for what, result, ok in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    for line in lines:
        yield "| " + " | ".join(map(str.ljust, line, widths)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run every stage tiny, on the CPU")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the stages whose names contain this")
    arguments, started = parser.parse_args(), time.monotonic()
    rehearse = arguments.rehearse
    os.environ |= {
        "HF_HUB_OFFLINE": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    if rehearse:  # Triton and torch read these on import
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

    sys.path[1:1] = [str(ROOT), str(ROOT / "tests")]
    import gpu_accuracy
    import gpu_speed
    import torch
    import transformers
    import triton

    if not rehearse and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. With --rehearse the stages run tiny on the CPU.")
    results: dict[str, list[Row]] = {}
    # Timed stages get the card to themselves. CUDA does not survive a fork.
    for module, workers in (gpu_accuracy, min(os.cpu_count() or 1, 8)), (gpu_speed, 1):
        stages = {
            name: partial(stage, rehearse) for name, stage in module.STAGES.items() if arguments.only in name
        }
        results |= run(stages, workers, started + SECONDS, "fork" if rehearse else "spawn")
    if not results:
        sys.exit(f"No stage has {arguments.only!r} in its name.")

    place = "Rehearsal on the CPU, whose speeds mean nothing" if rehearse else torch.cuda.get_device_name()
    versions = ", ".join(
        f"{library.__name__} {library.__version__}" for library in (torch, triton, transformers)
    )
    print(f"{place}; {versions}; {time.monotonic() - started:.0f} s\n", *table(results), sep="\n")
    sys.exit(any(ok is False for rows in results.values() for _, _, ok in rows))


if __name__ == "__main__":
    main()
