"""Runs a client in a network namespace that has only loopback, since many call home by themselves.

The namespace's ports from 8000 up are handed to this process, which passes their bytes to the servers.
"""

import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from urllib.parse import urlsplit

FIRST_PORT = 8000


def run_isolated(urls, *command, env=None):
    """The client's standard output."""
    from tests.programs import missing, program  # not in the namespace, where this file is a script

    unshare = [program("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("needs permission to make a network namespace")
    ours, theirs = socket.socketpair()
    launcher = [*unshare, sys.executable, __file__, theirs.fileno(), len(urls), program("ip"), *command]
    with theirs:  # closing it ends the relay
        threading.Thread(target=relay, args=(ours, urls), daemon=True).start()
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


def relay(channel, urls):
    listeners = [socket.socket(fileno=number) for number in socket.recv_fds(channel, 1, len(urls))[1]]
    while channel not in (ready := select.select([*listeners, channel], [], [])[0]):
        server = urlsplit(urls[listeners.index(ready[0])])
        with ready[0].accept()[0] as near, socket.create_connection((server.hostname, server.port)) as far:
            for source, sink in ((near, far), (far, near)):
                threading.Thread(target=copy, args=(source.dup(), sink.dup()), daemon=True).start()
    for end in (*listeners, channel):
        end.close()


def copy(source, sink):
    with source, sink, suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    _, channel, count, ip, *command = sys.argv
    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    listeners = [socket.create_server(("127.0.0.1", FIRST_PORT + index)) for index in range(int(count))]
    socket.send_fds(socket.socket(fileno=int(channel)), [b"."], [one.fileno() for one in listeners])
    os.execvp(command[0], command)
