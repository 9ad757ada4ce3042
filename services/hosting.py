"""What a replica needs of a service, and the gRPC server that it gives to it."""

import hmac
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Protocol, TypeAlias

import grpc

from triptych.connectors.channels import TOKEN_HEADER, Transport
from triptych.runners.errors import SetupError
from triptych.services.settings import Settings, join_address

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# Initial metadata by which a replica says that a call has reached it, and so could have harmed it.
ACCEPTED = ("triptych-accepted", "1")

_COMMON = [
    # A call can be silent for minutes while its client sends keepalive pings.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]


class Service(Protocol):
    """Built on any thread, and from `start` onwards used on one event loop."""

    async def start(self, server: grpc.aio.Server) -> list[str]:
        """Adds its servicers to a server that is not yet running, and returns their names."""

    def gauges(self) -> dict[str, float]: ...

    def step_seconds(self) -> float:
        """How long its present step has made no progress."""
        return 0.0

    def begin_drain(self) -> None:
        """The replica will stop once it is no longer busy."""
        return

    def busy(self) -> bool:
        """Whether stopping now would interrupt a request."""

    async def close(self) -> None: ...


class StepClock:
    """Entered around each step. A step may be long, so it times the wait for any progress."""

    def __init__(self, progress: Callable[[], int]) -> None:
        self._progress, self._seen = progress, 0
        self._running, self._since = False, 0.0

    def __enter__(self) -> None:
        self._since, self._running = time.monotonic(), True

    def __exit__(self, *_: object) -> None:
        self._running = False

    @property
    def seconds(self) -> float:
        if (progress := self._progress()) != self._seen:
            self._seen, self._since = progress, time.monotonic()
        return time.monotonic() - self._since if self._running else 0.0


class _TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        shown = str(dict(call.invocation_metadata).get(TOKEN_HEADER, ""))
        if call.method.startswith("/grpc.") or hmac.compare_digest(shown.encode(), self._token):
            return await continuation(call)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    @staticmethod
    async def _refuse(_: object, context: Any) -> Any:
        await context.abort(
            grpc.StatusCode.UNAUTHENTICATED, "the cluster token is missing or wrong"
        )


def internal_server(transport: Transport) -> grpc.aio.Server:
    options = [("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)]
    return grpc.aio.server(
        interceptors=[_TokenCheck(transport.token)] if transport.token else [],
        options=[*_COMMON, *options, *transport.keepalive()],
    )


def public_server(settings: Settings, shared: bool) -> grpc.aio.Server:
    """The system spreads connections over the servers that share a port."""
    options = [
        ("grpc.max_receive_message_length", settings.limits.request_bytes),
        ("grpc.so_reuseport", int(shared)),
        # Or gRPC would take in megabytes of each call that has not been admitted yet.
        ("grpc.http2.bdp_probe", 0),
        # Calls are refused by the gateway's own count, with a cause.
        ("grpc.server.max_pending_requests", 100_000),
        ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ]
    return grpc.aio.server(options=[*_COMMON, *options])


def listen(host: str, port: int, shared: bool = False) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048, reuse_port=shared)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SetupError(f"cannot listen on {join_address(host, port)}: {cause}") from None


async def accept(context: Context, theirs: str, ours: str) -> None:
    """Takes a call from a gateway whose compatibility id is this replica's."""
    if theirs != ours:
        details = f"this replica's compatibility id is {ours}, not {theirs}"
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, details)
    await context.send_initial_metadata([ACCEPTED])


def die(what: str) -> NoReturn:
    """Call while handling an exception. A replica with a dead loop must be replaced."""
    log.exception("The %s died; exiting.", what)
    os._exit(1)
