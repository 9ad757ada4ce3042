"""Runs the HTTP application under uvicorn, and closes the connections that are idle."""

import asyncio
import contextlib
import resource
import socket
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, Literal

import uvicorn
from starlette.types import ASGIApp

from triptych.services.config.settings import Settings
from triptych.services.gateway.api.http import websocket
from triptych.services.runtime.tls import GatewayTls

# Longer than clients' pools keep a connection, so that none is closed as a request sets out.
KEEP_ALIVE_SECONDS = 75
MAX_FILES = 1 << 20  # Linux's own ceiling, for a hard limit that is infinite.
_CLOSE = (b"connection", b"close")


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings, tls: GatewayTls | None) -> None:
        self._client_seconds = settings.limits.client_seconds
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws=_websocket_protocol(),
                ws_max_size=websocket.MAX_MESSAGE_BYTES,
                ws_per_message_deflate=False,  # A message could grow past the bytes counted.
                ws_ping_interval=min(websocket.PING_SECONDS, self._client_seconds / 3),
                ws_ping_timeout=None,  # A call that is ready to read times its client itself.
                log_config=None,
                access_log=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=1,
            )
        )
        self.config.load()
        self.config.ssl = tls.http_context() if tls else None

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Installs no signal handlers, since signals belong to the launcher."""
        yield

    def start(self, listening: socket.socket) -> None:
        _raise_file_limit()
        self._serving = asyncio.create_task(self.serve([listening]))
        self._closing_silent = asyncio.create_task(self._close_silent_connections())

    async def _close_silent_connections(self) -> None:
        """Keeps closing the connections that take too long over a request's headers.

        uvicorn's own timer runs only from the end of a response to the next byte. So it misses a
        connection that never sends anything, and one that stops within its headers.
        """
        connections: set[Any] = self.server_state.connections
        idle_since: dict[tuple[Any, Any], float] = {}  # By connection and its last request.
        while True:
            await asyncio.sleep(min(self._client_seconds / 4, 5))
            now = time.monotonic()
            plain = filter(self._is_plain_http, connections)
            idle = [(c, c.cycle) for c in plain if not c.cycle or c.cycle.response_complete]
            idle_since = {key: idle_since.get(key, now) for key in idle}
            for (connection, last_request), since in idle_since.items():
                if now - since > self._client_seconds + (KEEP_ALIVE_SECONDS if last_request else 0):
                    connection.transport.close()

    def end_keep_alive(self) -> None:
        """Within a second, every response tells its client to close the connection."""
        if _CLOSE not in self.config.encoded_headers:
            self.config.encoded_headers.append(_CLOSE)

    def begin_drain(self, close_idle_after: float) -> None:
        """Sends new connections and clients' next requests to any gateway that shares the port."""
        for server in getattr(self, "servers", ()):
            server.close()
        self.end_keep_alive()
        asyncio.get_running_loop().call_later(close_idle_after, self._close_idle_connections)

    def _close_idle_connections(self) -> None:
        for connection in list[Any](self.server_state.connections):
            if self._is_plain_http(connection):
                connection.shutdown()
            else:
                connection.begin_drain()

    def _is_plain_http(self, connection: object) -> bool:
        return isinstance(connection, self.config.http_protocol_class)

    async def close(self) -> None:
        self._closing_silent.cancel()
        self.should_exit = True
        await self._serving


def _websocket_protocol() -> type[asyncio.Protocol] | Literal["none"]:
    """The GPU's tests run on an image that lacks the library, and open no WebSocket."""
    if not find_spec("websockets"):
        return "none"
    from triptych.services.gateway.api.http.websocket_protocol import WebSocketProtocol

    return WebSocketProtocol


def _raise_file_limit() -> None:
    """Raises the soft limit on open files, often 1,024, to the hard one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS has a lower ceiling than it reports.
        soft = MAX_FILES if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
