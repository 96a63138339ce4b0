"""The front end's side of the engine process. Imports no torch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Thread

from tailrace.server.engine.processes.child import Assignment, Child
from tailrace.server.messages import (
    Abort,
    CoreShare,
    EngineConfig,
    Needs,
    PoolRequest,
    Progress,
    Ready,
    Request,
    Update,
)

Outbox = SimpleQueue[list[Request] | PoolRequest | Abort | CoreShare | None]


def deliver(outbox: Outbox, connection: Connection) -> None:
    """The engine reads only between steps, so a large message would block its sender."""
    with suppress(OSError):  # `receive` reports the engine's death
        while (message := outbox.get()) is not None:
            connection.send(message)


def survey(configs: Sequence[EngineConfig]) -> list[Needs]:
    """In a process of its own, since it takes torch. Raises EngineError for a model that cannot run."""
    child = Child(Assignment(configs[0], surveyed=tuple(configs)))
    with child.connection:
        try:
            return child.receive()
        finally:
            child.stop()


class EngineHandle:
    def __init__(self, config: EngineConfig):
        """Returns at once, while the engine loads."""
        self._child = Child(Assignment(config))
        self._outbox = Outbox()
        self._sender = Thread(target=deliver, args=(self._outbox, self._child.connection), daemon=True)
        self._sender.start()

    @property
    def pid(self) -> int:
        return self._child.process.pid

    @property
    def was_killed(self) -> bool:
        return (self._child.process.returncode or 0) < 0

    def fileno(self) -> int:
        """Readable whenever `receive` would not wait."""
        return self._child.connection.fileno()

    def wait_ready(self, on_progress: Callable[[Progress], object] | None = None) -> Ready:
        while isinstance(message := self._child.receive(), Progress):
            if on_progress:
                on_progress(message)
        return message

    def send(self, message: list[Request] | PoolRequest | Abort | CoreShare) -> None:
        self._outbox.put(message)

    def receive(self) -> Update:
        """Waits for the next step. Raises EngineError once the engine is dead."""
        return self._child.receive()

    def close(self) -> None:
        self._child.stop()
        self._outbox.put(None)
        self._sender.join()
        self._child.connection.close()
