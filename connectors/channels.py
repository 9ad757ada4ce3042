"""gRPC channels between Triptych's own services."""

import grpc

# Large data goes in chunks of about this size, so that it never holds an event loop for long.
CHUNK_BYTES = 1 << 20

# The largest request that a client may send. No internal hop has a lower limit.
MAX_MESSAGE_BYTES = 128 << 20

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # Peers come up at about the same time, so the default back-off would slow every start.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A peer that is frozen or cut off fails its calls in about 30 s.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, _OPTIONS)


class Channels:
    """One channel an address. The least recently used is closed, since replicas come and go."""

    LIMIT = 512  # Well above the replicas of any pool, so a channel in use is not closed.

    def __init__(self) -> None:
        self._open: dict[str, grpc.aio.Channel] = {}

    async def get(self, address: str) -> grpc.aio.Channel:
        channel = self._open.pop(address) if address in self._open else open_channel(address)
        self._open[address] = channel
        if len(self._open) > self.LIMIT:
            await self._open.pop(next(iter(self._open))).close()
        return channel

    async def close(self) -> None:
        while self._open:
            await self._open.popitem()[1].close()
