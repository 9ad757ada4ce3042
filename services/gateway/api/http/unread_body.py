"""Lets a client finish sending a body that has already been refused.

Closing a socket that has unread bytes resets the connection, and a client that is still writing
then never reads its answer.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.services.config.settings import Limits

EXTRA_BYTES = 256 << 20  # So much more than the largest body allowed is discarded.
SILENCE_SECONDS = 5  # A client that sends nothing for so long is not still sending.
KEEP_ALIVE_BYTES = 1 << 20  # After a larger unread body, the connection closes.


def discarding_unread_bodies(
    app: ASGIApp, limits: Limits, own_limits: Mapping[str, int]
) -> ASGIApp:
    """`own_limits` has the most bytes in a body, for paths that `request_mb` does not bound."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_chunked = "transfer-encoding" in headers
        declared = int(headers.get("content-length", 0))
        if not is_chunked and not declared:
            return await app(scope, receive, send)
        body = _RequestBody(
            receive, send, keep_alive=not is_chunked and declared <= KEEP_ALIVE_BYTES
        )
        await app(scope, body.receive, body.send)
        allowed = own_limits.get(scope["path"], limits.request_bytes)
        await body.finish(allowed + EXTRA_BYTES, limits.client_seconds)

    return wrapped


class _RequestBody:
    """Sends an early response whole and at once, but ends it only after the request's body."""

    def __init__(self, receive: Receive, send: Send, keep_alive: bool) -> None:
        self._receive = receive
        self._send = send
        self._keep_alive = keep_alive
        self._has_ended = False
        self._is_holding_response = False

    async def receive(self) -> Message:
        message = await self._receive()
        if not message.get("more_body"):
            self._has_ended = True
        return message

    def send(self, message: Message) -> Awaitable[None]:
        """It is no coroutine, since every token passes through it."""
        if self._has_ended:
            return self._send(message)
        if message["type"] == "http.response.start":
            if not self._keep_alive:
                headers = [*message.get("headers", ()), (b"connection", b"close")]
                message = {**message, "headers": headers}
        elif not message.get("more_body"):
            self._is_holding_response = True
            message = {**message, "more_body": True}
        return self._send(message)

    async def finish(self, max_bytes: int, seconds: float) -> None:
        if not self._is_holding_response:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._discard(max_bytes)
        await self._send({"type": "http.response.body"})

    async def _discard(self, max_bytes: int) -> None:
        while not self._has_ended and max_bytes > 0:
            async with asyncio.timeout(SILENCE_SECONDS):
                message = await self.receive()
            max_bytes -= len(message.get("body", b""))
