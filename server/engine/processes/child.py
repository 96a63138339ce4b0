"""Starts an engine process, and tells when and why it has gone."""

import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tailrace.server.messages import EngineConfig, EngineError

EXIT_SECONDS = 5
STDERR = 2


class Assignment(NamedTuple):
    """The first message to a new process. Rank 0 is the engine, which starts the other ranks."""

    config: EngineConfig
    rank: int = 0
    rendezvous: str = ""  # the file through which the ranks find each other
    surveyed: tuple[EngineConfig, ...] = ()  # if any, the process only says what these need


class Child:
    """It lives as long as its standard input is open, so it never outlives this process."""

    def __init__(self, assignment: Assignment):
        self.name = f"Rank {assignment.rank} of the engine" if assignment.rank else "The engine"
        ours, theirs = socket.socketpair()
        with theirs:
            # A module rather than multiprocessing, which would import the user's script a second time.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tailrace.server.engine.processes.main", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=STDERR,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        self.connection = Connection(ours.detach())
        self.connection.send(assignment)
        self.error: EngineError | None = None

    def receive(self) -> Any:
        if self.error is None:
            try:
                message = self.connection.recv()
            except (EOFError, OSError):
                code = self.stop()
                ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                message = EngineError(f"{self.name} {ending}.")
            if not isinstance(message, EngineError):
                return message
            self.error = message
        raise self.error

    def stop(self) -> int:
        assert self.process.stdin
        self.process.stdin.close()
        try:
            return self.process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()
