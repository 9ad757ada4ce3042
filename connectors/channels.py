"""gRPC channels between Triptych's own services."""

import asyncio
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import grpc

from triptych.connectors.tls import SERVICE_NAME, Credentials, MutualTls

# Large data goes in chunks of about this size, so that it never holds an event loop for long.
CHUNK_BYTES = 1 << 20

TOKEN_HEADER = "triptych-cluster-token"


def is_own_cancellation() -> bool:
    """Whether a CancelledError is this task's. gRPC also raises one for a call that was cancelled
    elsewhere, whose write has failed, or whose channel has closed."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


@dataclass(frozen=True)
class ChannelConfig:
    """The token, the keepalive time and the TLS for every call within a cluster."""

    token: str = field(default="", repr=False)
    # A peer that is frozen or cut off for this long fails its calls.
    silence_seconds: float = 10
    tls: MutualTls | None = None

    def credentials(self) -> Credentials | None:
        """What a channel would use if it were opened now. It keeps them, also to reconnect."""
        return self.tls.current() if self.tls else None

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return ((TOKEN_HEADER, self.token),) if self.token else ()

    def keepalive(self) -> list[tuple[str, int]]:
        milliseconds = int(self.silence_seconds * 1000)
        return [
            ("grpc.keepalive_time_ms", max(500, milliseconds // 4)),
            ("grpc.keepalive_timeout_ms", milliseconds),
            ("grpc.http2.ping_timeout_ms", milliseconds),
            ("grpc.http2.max_pings_without_data", 0),
        ]

    def options(self) -> list[tuple[str, int]]:
        return [
            *self.keepalive(),
            ("grpc.max_receive_message_length", -1),  # The gateway has applied the limit.
            ("grpc.enable_http_proxy", 0),
            ("grpc.min_reconnect_backoff_ms", int(self.silence_seconds * 1000)),  # To connect.
            # Peers come up at about the same time, so the default back-off would slow every start.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
        ]

    def open(self, address: str) -> grpc.aio.Channel:
        channel: grpc.aio.Channel = self.open_with(grpc.aio, address)
        return channel

    def open_with(self, module: ModuleType, address: str) -> Any:
        """`module` is grpc for a blocking channel, or grpc.aio."""
        if not (credentials := self.credentials()):
            return module.insecure_channel(address, self.options())
        options = [*self.options(), ("grpc.ssl_target_name_override", SERVICE_NAME)]
        return module.secure_channel(address, credentials.grpc_channel, options)

    def add_port(self, server: grpc.aio.Server, address: str) -> int:
        """Makes a server listen for such channels, and returns the port."""
        if self.tls:
            return server.add_secure_port(address, self.tls.server_credentials())
        return server.add_insecure_port(address)


class ChannelPool:
    """One channel for each address. The least recently used is closed, since peers come and go."""

    LIMIT = 512  # Well above the replicas of any pool, so a channel in use is not closed.

    def __init__(self, channel_config: ChannelConfig) -> None:
        self.channel_config = channel_config
        self._open: dict[tuple[str, Credentials | None], grpc.aio.Channel] = {}

    async def get(self, address: str) -> grpc.aio.Channel:
        key = address, self.channel_config.credentials()  # A renewed certificate needs a new one.
        channel = self._open.pop(key, None) or self.channel_config.open(address)
        self._open[key] = channel
        if len(self._open) > self.LIMIT:
            await self._open.pop(next(iter(self._open))).close()
        return channel

    async def close(self) -> None:
        while self._open:
            await self._open.popitem()[1].close()
