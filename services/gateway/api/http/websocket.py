"""Carries one call's JSON events over a WebSocket, within the limits of an HTTP request."""

import asyncio
import contextlib
import json
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.types import Receive, Send

from triptych.protos.v1.inference_pb2 import ErrorDetail
from triptych.services.gateway.api.http.bodies import Json
from triptych.services.gateway.api.http.call import FINAL_ERROR_SECONDS
from triptych.services.gateway.api.http.reply_headers import reply_headers
from triptych.services.gateway.api.http.routes import error_response
from triptych.services.gateway.observability.timeline import Timeline
from triptych.services.gateway.request.admission import AdmissionTicket
from triptych.services.gateway.request.errors import RequestError, too_large

MAX_MESSAGE_BYTES = 21 << 20  # OpenAI allows 15 MiB of audio in an event, which is in base64.
PING_SECONDS = 20.0  # Proxies cut a connection that is silent for long.
# Our own messages from the protocol to the application, beside those of ASGI.
PROGRESS = "triptych.progress"
DRAIN = "triptych.drain"
# WebSocket close codes. OpenAI's SDK can reconnect after the last three.
POLICY_VIOLATION = 1008
MESSAGE_TOO_BIG = 1009
INTERNAL_ERROR = 1011
SERVICE_RESTART = 1012
TRY_AGAIN_LATER = 1013
_CLOSE_CODES = {
    413: MESSAGE_TOO_BIG,
    429: TRY_AGAIN_LATER,
    500: INTERNAL_ERROR,
    503: TRY_AGAIN_LATER,
}


class SocketClosedError(Exception):
    """The client has closed its WebSocket, or lost it."""


class EventSocket:
    """One WebSocket. It is either refused, or accepted for an admitted call."""

    def __init__(self, receive: Receive, send: Send, timeline: Timeline) -> None:
        self._receive = receive
        self._send = send
        self._timeline = timeline
        self.is_accepted = False

    async def refuse(self, error: RequestError) -> None:
        """Answers the handshake as an HTTP route would."""
        response = error_response(error)
        headers = response.raw_headers + reply_headers(self._timeline)
        start = {"status": response.status_code, "headers": headers}
        with contextlib.suppress(SocketClosedError):
            await self._write("websocket.http.response.start", **start)
            await self._write("websocket.http.response.body", body=response.body)

    async def accept(
        self, ticket: AdmissionTicket, headers: Mapping[str, str], subprotocol: str | None
    ) -> None:
        self._ticket = ticket
        self.is_accepted = True
        all_headers = reply_headers(self._timeline, headers)
        await self._write("websocket.accept", headers=all_headers, subprotocol=subprotocol)

    async def receive(self) -> bytes | None:
        """Returns the next message, or None if the gateway has begun to drain.

        The message counts against the call's ticket until this is called again. Raises RequestError
        if it is past a limit, or if the client answers no ping for `limits.client_seconds`.
        """
        self._ticket.reserve(0)
        while True:
            message = await self._ticket.client_io(self._receive())
            if message["type"] == PROGRESS:
                self._ticket.reserve(message["size"])
            elif message["type"] == DRAIN:
                return None
            elif message["type"] == "websocket.receive":
                data: bytes = message.get("bytes") or message.get("text", "").encode()
                self._ticket.reserve(len(data))
                return data
            elif message.get("code") == MESSAGE_TOO_BIG:
                raise too_large(f"a message is larger than {MAX_MESSAGE_BYTES >> 20} MiB")
            elif message["type"] == "websocket.disconnect":
                raise SocketClosedError

    async def send(self, event: Json) -> None:
        await self._ticket.client_io(self._write("websocket.send", text=json.dumps(event)))

    async def close(self, error: RequestError, last_event: Json) -> None:
        code = _CLOSE_CODES.get(error.http_status, POLICY_VIOLATION)
        with contextlib.suppress(SocketClosedError, TimeoutError):
            async with asyncio.timeout(FINAL_ERROR_SECONDS):
                await self._write("websocket.send", text=json.dumps(last_event))
                code = SERVICE_RESTART if error.draining else code
                await self._write("websocket.close", code=code, reason=error.code)

    async def _write(self, kind: str, **fields: object) -> None:
        try:
            await self._send({"type": kind, **fields})
        except (OSError, RuntimeError):  # uvicorn raises the second once it has closed the socket.
            raise SocketClosedError from None


def check_origin(headers: Headers) -> None:
    """Refuses a page of another site, whatever key it has. Raises RequestError.

    Browsers keep such a page from sending a key or reading an answer over HTTP, but they apply no
    such rule to a WebSocket.
    """
    origin = headers.get("origin")
    if origin and origin.partition("://")[2] != headers.get("host", ""):
        cause = "pages of other sites may not open a WebSocket here"
        raise RequestError(ErrorDetail.REASON_FORBIDDEN, cause)
