"""One admitted call over HTTP, from its body to its last event."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from triptych.services.config.settings import Limits
from triptych.services.gateway.api.openai import response as shapes
from triptych.services.gateway.api.openai.request import B, read_body
from triptych.services.gateway.call import ClientCall
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.request.admission import SMALL_BYTES, AdmissionTicket
from triptych.services.gateway.request.complexity import check_json
from triptych.services.gateway.request.errors import RequestError

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
LAST_WORD_SECONDS = 1  # For the error that ends a stream, whose client may have stopped reading.

T = TypeVar("T")


class HttpCall(Response):
    """Reads and answers while it is sent, and stops as soon as the client is gone."""

    call: ClientCall

    def __init__(
        self, gateway: Gateway, limits: Limits, answer: Callable[["HttpCall"], Awaitable[None]]
    ) -> None:
        super().__init__()
        self.gateway, self.limits, self._answer = gateway, limits, answer
        self.received = bytearray()
        self._started = self._streams = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        try:
            async with self.gateway.admit(self.request.headers, ClientDisconnect) as self.call:
                await self.call.with_client(
                    _read_body(self.request, self.call.ticket, self.received)
                )
                answering = asyncio.ensure_future(self._answer(self))
                # The body has been read, so the only message left to come is the disconnection.
                leaving = asyncio.ensure_future(receive())
                try:
                    await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                    if answering.done():
                        answering.result()
                finally:
                    answering.cancel()
                    leaving.cancel()
        except ClientDisconnect:
            await Response(status_code=400)(scope, receive, send)
        except RequestError as error:
            if not self._started:
                raise
            events = shapes.sse_event(shapes.request_error_body(error)) + shapes.END_OF_STREAM
            with contextlib.suppress(TimeoutError):
                if self._streams:
                    await asyncio.wait_for(send(_body(events, more=False)), LAST_WORD_SECONDS)

    async def read(self, kind: type[B], convert: Callable[[B], T]) -> T:
        """Empties the body, since the result has all that is needed of it."""

        def parse() -> T:
            check_json(self.received, self.limits)
            fields = read_body(kind, self.received)
            self.received.clear()
            return convert(fields)

        return await asyncio.to_thread(parse) if len(self.received) > SMALL_BYTES else parse()

    async def send(self, response: Response | shapes.Json) -> None:
        response = JSONResponse(response) if isinstance(response, dict) else response
        self._started, request = True, self.request  # A failure to serialize still gets a status.
        await self.call.with_client(response(request.scope, request.receive, self._send))

    async def send_events(self, events: bytes, more: bool) -> None:
        if not self._started:  # Only now, so that any earlier error has its own status.
            self._started = self._streams = True
            start = {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
            await self._send(start)
        await self.call.with_client(self._send(_body(events, more)))


def _body(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


async def _read_body(request: Request, ticket: AdmissionTicket, body: bytearray) -> None:
    ticket.reserve(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        if len(body) + len(chunk) > ticket.bytes:
            ticket.reserve(len(body) + len(chunk))
        body += chunk
