"""Shows how far a start-up has come."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tailrace.server.messages import Progress

LOG_SECONDS = 5.0
OnProgress = Callable[[Progress], object]
log = logging.getLogger("tailrace")


def loading_progress() -> AbstractContextManager[OnProgress]:
    return progress_bar() if sys.stderr.isatty() else progress_log()


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting the engine", total=None)
        yield lambda progress: bar.update(
            task, description=progress.stage, completed=progress.fraction, total=1
        )


@contextmanager
def progress_log(stage: str = "Starting the engine") -> Iterator[OnProgress]:
    """A line as each later stage begins, and more while a stage lasts."""
    latest, started, ended = Progress(stage, 0.0), time.monotonic(), threading.Event()

    def note(progress: Progress) -> None:
        nonlocal latest
        if progress.stage != latest.stage:
            log.info("%s", progress.stage)
        latest = progress

    def repeat() -> None:
        while not ended.wait(LOG_SECONDS):
            share = f": {latest.fraction:.0%}" if latest.fraction else ""
            log.info("%s%s (%.0f s so far)", latest.stage, share, time.monotonic() - started)

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield note
    finally:
        ended.set()
