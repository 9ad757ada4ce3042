"""Imports Ray, torch and a replica's modules once, and forks each worker of a local Ray.

A replica then starts with those imports done, and shares their memory with the others. This process
opens no gRPC channel and no device, so a child finds neither in use. If it is gone, fork_client.py
starts each worker in the usual way.
"""

import contextlib
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from triptych.services.cluster.ray.fork_client import OOM_SCORE_FILE, SOCKET_PATH
from triptych.services.runtime.heap import freezing_gc

# No module that these import may make a value at import that must differ between replicas.
PRELOADED = (
    "triptych.services.cluster.ray.actor",
    "triptych.services.replica.model_services",
    "triptych.services.runtime.family",
)


@contextlib.contextmanager
def fork_server(private_folder: Path) -> Iterator[None]:
    """Runs the server, and names its socket in this process's environment. Only Linux gets one,
    since macOS's system libraries do not survive a fork."""
    path = str(private_folder / "fork.sock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
            if sys.platform == "linux":
                listener.bind(path)  # It fails if the path is too long for a socket.
                listener.listen()
                process = stack.enter_context(_start(listener))
                stack.callback(process.kill)
                os.environ[SOCKET_PATH] = path
                stack.callback(os.environ.pop, SOCKET_PATH, None)
        yield


def _start(listener: socket.socket) -> "subprocess.Popen[bytes]":
    # Ray would give a replica one thread for each of these, and a fork copies no threads.
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
        stdin=subprocess.PIPE,  # The server ends when this closes, even if its parent is killed.
        env=os.environ | threads,
        pass_fds=[listener.fileno()],
        process_group=0,
    )


def preload() -> None:
    with freezing_gc():  # A collection in a child would copy every page that holds an object.
        for module in PRELOADED:
            importlib.import_module(module)


def _fork_for_each_client(listener: socket.socket) -> socket.socket | None:
    """Returns a client's connection in each child. Returns None here, once forking must end."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the children.
    while True:
        readable, _, _ = select.select([listener, sys.stdin], [], [])
        # A library's thread may hold a lock, which a child would wait on for ever.
        if sys.stdin in readable or psutil.Process().num_threads() > 1:
            return None
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()


def _receive_request(connection: socket.socket) -> Any:
    """Returns None if the client has given up, and so starts the worker itself."""
    with contextlib.suppress(OSError, ValueError), connection, connection.makefile("rb") as file:
        connection.sendall(b"\n")
        return json.load(file)
    return None


def _become_worker(request: Any) -> None:
    """Takes on what the worker would have inherited from Ray, and runs Ray's script."""
    os.setpgid(0, 0)  # Ray may end a worker's whole process group.
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    os.environ.clear()
    os.environ.update(request["environment"])
    resource.setrlimit(resource.RLIMIT_NOFILE, request["open_files"])
    with contextlib.suppress(OSError):
        Path(OOM_SCORE_FILE).write_text(request["oom_score"])
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        preload()
        connection = _fork_for_each_client(listener)
    request = connection and _receive_request(connection)
    if not request:
        os._exit(0)  # An orderly exit with torch loaded takes a second.
    _become_worker(request)


if __name__ == "__main__":
    main()
