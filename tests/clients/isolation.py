"""Runs a client in a network namespace that has only loopback, since many call home by themselves.

The namespace's port 8000 is handed to this process, which passes its bytes to and from the server.
"""

import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from urllib.parse import urlsplit

ADDRESS = ("127.0.0.1", 8000)


def run_isolated(url, *command, env=None):
    """The client's standard output."""
    from tests.programs import missing, program  # not in the namespace, where this file is a script

    unshare = [program("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("needs permission to make a network namespace")
    ours, theirs = socket.socketpair()
    launcher = [*unshare, sys.executable, __file__, theirs.fileno(), program("ip"), *command]
    with theirs:  # closing it ends the relay
        threading.Thread(target=relay, args=(ours, urlsplit(url)), daemon=True).start()
        done = subprocess.run(
            list(map(str, launcher)),
            pass_fds=[theirs.fileno()],
            env={"PATH": os.environ["PATH"]} | (env or {}),
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def relay(channel, server):
    [descriptor] = socket.recv_fds(channel, 1, 1)[1]
    with channel, socket.socket(fileno=descriptor) as listener:
        while select.select([listener, channel], [], [])[0] == [listener]:
            ends = listener.accept()[0], socket.create_connection((server.hostname, server.port))
            for source, sink in (ends, ends[::-1]):
                threading.Thread(target=copy, args=(source.dup(), sink.dup()), daemon=True).start()
            for end in ends:
                end.close()


def copy(source, sink):
    with source, sink, suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    _, channel, ip, *command = sys.argv
    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    with socket.create_server(ADDRESS) as listener:
        socket.send_fds(socket.socket(fileno=int(channel)), [b"."], [listener.fileno()])
    os.execvp(command[0], command)
