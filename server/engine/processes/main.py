"""The main program of the engine's process, and of each further rank."""

import gc
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from threading import Lock, Thread
from typing import NoReturn

from tailrace.models.errors import CheckpointError
from tailrace.server.engine.processes.child import Assignment, Child
from tailrace.server.messages import Abort, CoreShare, EngineError, Progress

SWITCH_SECONDS = 0.0005  # how long a background thread may keep the step loop from the interpreter


class Parent:
    def __init__(self, connection: Connection):
        self.connection = connection
        self.lock = Lock()
        self.before_exit: Callable[[], None] = lambda: None
        self.poller = select.poll()
        self.poller.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        with self.lock:
            self.connection.send(message)

    def fail(self, message: str) -> NoReturn:
        with suppress(OSError):
            self.send(EngineError(message))
        self.before_exit()
        os._exit(1)


def exit_with_parent(parent: Parent) -> None:
    os.read(0, 1)
    parent.before_exit()
    os._exit(0)


def exit_with_rank(rank: Child, parent: Parent) -> None:
    """A rank never speaks but to fail, and the others would wait for it forever."""
    try:
        rank.receive()
    except EngineError as error:
        parent.fail(str(error))


def lead(assignment: Assignment, parent: Parent) -> None:
    if assignment.config.tensor_parallel_size > 1:
        # A file without a name, so that nothing is left of it however the ranks end.
        assignment = assignment._replace(rendezvous=f"/proc/{os.getpid()}/fd/{os.memfd_create('ranks')}")
    others = [Child(assignment._replace(rank=n)) for n in range(1, assignment.config.tensor_parallel_size)]
    for rank in others:
        Thread(target=exit_with_rank, args=(rank, parent), daemon=True).start()

    # Imported late, so that the ranks import together and a dying parent is noticed meanwhile.
    from tailrace.models.spec import PoolingSpec
    from tailrace.server.engine.core import Engine
    from tailrace.server.engine.pooling import PoolingEngine
    from tailrace.server.engine.processes.ranks import Ranks
    from tailrace.server.engine.startup.loading import load

    ranks = Ranks(assignment, [rank.connection for rank in others])
    loaded = load(assignment.config, parent.send, ranks)
    parent.send(Progress("Compiling and warming up", 0.0))
    engine = (
        PoolingEngine(loaded) if isinstance(loaded.model.spec.head, PoolingSpec) else Engine(loaded, ranks)
    )
    if isinstance(engine, Engine):
        parent.before_exit = engine.flush
    parent.send(Progress("Compiling and warming up", 1.0))
    gc.freeze()
    gc.enable()
    parent.send(engine.ready)
    while True:
        if not engine.busy:
            parent.poller.poll()
        while parent.poller.poll(0):
            message = parent.connection.recv()
            if isinstance(message, Abort):
                engine.abort(message.ids)
            elif isinstance(message, CoreShare):
                loaded.model.kernels.share_cores(message.engines)
            else:
                for request in message if isinstance(message, list) else [message]:
                    engine.add(request)
        parent.send(engine.step())


def follow(assignment: Assignment, parent: Parent) -> None:
    from tailrace.server.engine.processes.ranks import Ranks
    from tailrace.server.engine.startup.loading import load
    from tailrace.server.engine.startup.warm_up import start_executor

    ranks = Ranks(assignment, [parent.connection])
    loaded = load(assignment.config, ranks=ranks)
    executor, _ = start_executor(loaded, ranks, staged=loaded.model.kernels.device.type == "cuda")
    gc.freeze()
    gc.enable()
    while True:
        ranks.follow(executor)


def report_needs(assignment: Assignment, parent: Parent) -> None:
    from tailrace.server.engine.startup.survey import survey

    parent.send(list(map(survey, assignment.surveyed)))


def main() -> None:
    # Ctrl-C and service managers signal the whole group, but the front end decides when to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.disable()  # imports make many objects and no garbage
    parent = Parent(Connection(int(sys.argv[1])))
    Thread(target=exit_with_parent, args=(parent,), daemon=True).start()
    try:
        assignment = parent.connection.recv()
        (report_needs if assignment.surveyed else follow if assignment.rank else lead)(assignment, parent)
    except (EngineError, CheckpointError) as error:
        parent.fail(str(error))
    except (EOFError, ConnectionError):
        parent.fail("The engine lost one of its processes.")
    except Exception as error:
        traceback.print_exc()
        parent.fail(f"The engine failed with {error!r}.")


if __name__ == "__main__":
    main()
