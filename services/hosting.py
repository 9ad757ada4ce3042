"""What a replica needs of a service, and the gRPC server that it gives to it."""

import logging
import os
import socket
from typing import Any, Protocol, TypeAlias

import grpc

from triptych.connectors.channels import MAX_MESSAGE_BYTES
from triptych.runners.errors import SetupError
from triptych.services.settings import join_address

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Service(Protocol):
    """Built on any thread, and from `start` onwards used on one event loop."""

    async def start(self, server: grpc.aio.Server) -> list[str]:
        """Adds its servicers to a server that is not yet running, and returns their names."""

    def gauges(self) -> dict[str, float]: ...

    def begin_drain(self) -> None:
        """The replica will stop once it is no longer busy."""
        return

    def busy(self) -> bool:
        """Whether stopping now would interrupt a request."""

    async def close(self) -> None: ...


def new_server(shared: bool = False) -> grpc.aio.Server:
    """The system spreads connections over the servers that share a port."""
    return grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.so_reuseport", int(shared)),
            # A call can be silent for minutes while its client sends keepalive pings.
            ("grpc.http2.min_ping_interval_without_data_ms", 500),
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.keepalive_permit_without_calls", 1),
        ]
    )


def listen(host: str, port: int, shared: bool = False) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048, reuse_port=shared)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SetupError(f"cannot listen on {join_address(host, port)}: {cause}") from None


async def require_compatible(context: Context, theirs: str, ours: str) -> None:
    if theirs != ours:
        details = f"this replica's compatibility id is {ours}, not {theirs}"
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, details)


def die(what: str) -> None:
    """Call while handling an exception. A replica with a dead loop must be replaced."""
    log.exception("The %s died; exiting.", what)
    os._exit(1)
