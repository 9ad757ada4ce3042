"""The connection under an EventSocket."""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from triptych.services.gateway.api.http.websocket import DRAIN, PROGRESS


class WebSocketProtocol(WebSocketsSansIOProtocol):
    """uvicorn's protocol, which also reports the bytes of a message that is not yet whole.

    It reads no more until the application has taken each report. So a message counts against
    `limits.buffered_mb` as it arrives, and a pong shows the application that its client is alive.
    """

    _partial_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # A gateway that has given notice adds `Connection: close`, which an upgrade must not have.
        self.default_headers = [pair for pair in self.default_headers if pair[0] != b"connection"]

    def data_received(self, data: bytes) -> None:
        self._partial_bytes += len(data)
        super().data_received(data)
        if not (self.read_paused or self.close_sent or self.transport.is_closing()):
            self._report({"type": PROGRESS, "size": self._partial_bytes})
            self.read_paused = True
            self.transport.pause_reading()

    def send_receive_event_to_app(self) -> None:
        self._partial_bytes = 0
        super().send_receive_event_to_app()

    def begin_drain(self) -> None:
        self._report({"type": DRAIN})

    def _report(self, message: Any) -> None:
        self.queue.put_nowait(message)
