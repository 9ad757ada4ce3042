"""Chooses the gRPC port of `triptych serve`, so that a second server needs only its own --port."""

import contextlib
import socket
from collections.abc import Iterator

from triptych.runners.interface.errors import SetupError
from triptych.services.cli.lifecycle import console
from triptych.services.config.schema import ClusterConfig
from triptych.services.runtime.server import listen

PORTS_TO_TRY = 100


@contextlib.contextmanager
def claiming_grpc_port(config: ClusterConfig, may_move: bool) -> Iterator[ClusterConfig]:
    """Yields the config with the first free port from its own, and keeps other servers off that.

    A gateway binds its port only after downloads, and on Ray it shares it with any other that
    asks. Two servers that start together would thus both find it free, and get each other's
    calls. So each holds the UDP port of the same number, which the system frees when it exits.
    """
    with listen(config.host, config.http_port) as http:  # It names a fault of the host, too.
        family = http.family
    first = config.grpc_port
    ports = range(first, first + PORTS_TO_TRY) if may_move else [first]
    for port in ports:
        with socket.socket(family, socket.SOCK_DGRAM) as claim:
            is_free = port != config.http_port and _claim(claim, config.host, port)
            if is_free or not may_move:
                if port != first:
                    console.print(f"Port {first} is taken, so gRPC is on {port}")
                yield config.model_copy(update={"grpc_port": port})
                return
    raise SetupError(f"no port from {first} to {ports[-1]} is free; name one with --grpc-port")


def _claim(claim: socket.socket, host: str, port: int) -> bool:
    try:
        claim.bind((host, port))
        listen(host, port).close()
    except (OSError, SetupError):
        return False
    return True
