"""What a local Ray runs in place of its worker's script. It has the fork server start the worker.

Ray runs this file by its path. It imports only the standard library, so that it starts at once.
"""

import json
import os
import resource
import socket
import sys

SOCKET_PATH = "TRIPTYCH_FORK_SOCKET"
WORKER_SCRIPT = "TRIPTYCH_WORKER_SCRIPT"
OOM_SCORE_FILE = "/proc/self/oom_score_adj"
GREETING_SECONDS = 30  # Ray gives a worker 60 s to register, and a plain start needs some of them.


def _is_plain_worker(arguments: list[str]) -> bool:
    """A worker with a runtime environment may need another interpreter, or other packages."""
    hashes = [word for word in arguments if word.startswith("--runtime-env-hash=")]
    return hashes in ([], ["--runtime-env-hash=0"])


def _hand_over(command: list[str]) -> bool:
    """Returns whether a forked process has taken on the command."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(GREETING_SECONDS)
            connection.connect(os.environ[SOCKET_PATH])
            if not connection.recv(1):
                return False
            with open(OOM_SCORE_FILE) as file:  # noqa: PTH123  pathlib is slow to import.
                oom_score = file.read()
            request = {
                "command": command,
                "environment": dict(os.environ),
                "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
                "oom_score": oom_score,
            }
            connection.sendall(json.dumps(request).encode())
    except OSError:
        return False
    return True


def main() -> None:
    command = [os.environ[WORKER_SCRIPT], *sys.argv[1:]]
    if not (_is_plain_worker(command) and _hand_over(command)):
        os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main()
