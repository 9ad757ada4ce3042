"""One admitted call over HTTP, from its body to its last event."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.config.settings import Limits
from triptych.services.gateway.api.openai import response as shapes
from triptych.services.gateway.api.openai.request import B, read_body
from triptych.services.gateway.call import ClientCall
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.request.admission import SMALL_BYTES
from triptych.services.gateway.request.complexity import check_json
from triptych.services.gateway.request.errors import RequestError, too_slow

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# How long to try to send the error that ends a stream, whose client may have stopped reading.
FINAL_ERROR_SECONDS = 1
# Proxies cut a connection that is silent for long: nginx and AWS's load balancer after 60 s.
KEEP_ALIVE_SECONDS = 10.0
COMMENT_EVENT = b": keep-alive\n\n"

T = TypeVar("T")
HttpHandler = Callable[["HttpCall"], Awaitable[None]]
ErrorBody = Callable[[RequestError], shapes.Json]


class HttpCall:
    """Admits one request, reads it, and runs its handler.

    The handler is cancelled as soon as the client disconnects, or has left a write unread for
    `limits.client_seconds`.
    """

    call: ClientCall

    def __init__(
        self, gateway: Gateway, limits: Limits, request: Request, send: Send, error_body: ErrorBody
    ) -> None:
        self._error_body = error_body
        # Writes the events that end a stream which has failed. A handler may set another.
        self.error_events: Callable[[RequestError], bytes] = shapes.error_events
        self.gateway, self.limits, self.request, self._send = gateway, limits, request, send
        self.received = bytearray()
        self._started = self._streams = False
        self._writing_since = math.inf
        self._silent_since = math.inf  # It is infinite during a write, and after the last.
        self._keeping_alive: asyncio.Task[None] | None = None

    async def run(self, handler: HttpHandler) -> None:
        request, send = self.request, self._send
        try:
            async with self.gateway.admit(
                with_bearer_key(request.headers), ClientDisconnect
            ) as self.call:
                await self.call.client_io(self._read_body())
                await self._watch(asyncio.ensure_future(handler(self)))
        except ClientDisconnect:
            await Response(status_code=400)(request.scope, request.receive, send)
        except RequestError as error:
            if not self._started:
                response = error_response(error, self._error_body)
                return await response(request.scope, request.receive, send)
            events = self.error_events(error)
            with contextlib.suppress(TimeoutError):
                if self._streams:
                    await asyncio.wait_for(send(_body(events, more=False)), FINAL_ERROR_SECONDS)

    async def _watch(self, handling: asyncio.Future[None]) -> None:
        """Keeps one timer for the call, since a timer costs as much as a write does."""
        # The body has been read, so the only message left to come is the disconnection.
        both: list[asyncio.Future[Any]] = [handling, asyncio.ensure_future(self.request.receive())]
        limit = self.limits.client_seconds
        try:
            while not any(task.done() for task in both):
                if (waited := max(0, time.monotonic() - self._writing_since)) >= limit:
                    raise too_slow(limit)
                await asyncio.wait(
                    both, timeout=limit - waited, return_when=asyncio.FIRST_COMPLETED
                )
            if handling.done():
                handling.result()
        finally:
            for task in both:
                task.cancel()
            if self._keeping_alive:
                self._keeping_alive.cancel()

    async def _read_body(self) -> None:
        ticket = self.call.ticket
        ticket.reserve(int(self.request.headers.get("content-length", 0)))
        async for chunk in self.request.stream():
            if (size := len(self.received) + len(chunk)) > ticket.bytes:
                ticket.reserve(size)
            self.received += chunk

    async def read(self, kind: type[B], convert: Callable[[B], T]) -> T:
        """Parses the body as `kind`, frees its bytes, and returns what `convert` makes of it."""

        def parse() -> T:
            check_json(self.received, self.limits)
            fields = read_body(kind, self.received)
            self.received.clear()
            return convert(fields)

        return await asyncio.to_thread(parse) if len(self.received) > SMALL_BYTES else parse()

    @property
    def model_name(self) -> str:
        return self.call.model.info().name

    async def generate(self, request: api.GenerateRequest) -> tuple[ResponseStream, str]:
        """Starts generating. Returns the stream, and the model's name for the response."""
        stream = await self.call.generate(request)
        return stream, request.model or self.model_name

    def count_ignored_fields(self, count: int) -> None:
        """Call it once the request has reached its model. A field's name is a client's text, and
        anyone may read the metrics, so only the route is a label."""
        if count and self.call.slot:
            self.call.slot.metrics.ignored_fields.labels(self.request.scope["path"]).inc(count)

    def keep_alive(self, event: bytes = COMMENT_EVENT) -> None:
        """Declares the response a stream, and from now on sends `event` whenever it falls silent.

        The first one takes the headers with it, so only an error before then has its own status.
        """
        self._silent_since = time.monotonic()
        self._keeping_alive = asyncio.create_task(self._fill_silences(event))

    async def _fill_silences(self, event: bytes) -> None:
        while True:
            silence = max(0, time.monotonic() - self._silent_since)
            if silence < KEEP_ALIVE_SECONDS:
                await asyncio.sleep(KEEP_ALIVE_SECONDS - silence)
            else:
                await self.send_events(event, more=True)

    async def relay(
        self, stream: ResponseStream, events: Callable[[api.GenerateResponse], bytes]
    ) -> None:
        """Sends each delta of a stream, as the events that the protocol makes of it."""
        while not stream.delivered:
            await self.send_events(events(await stream.next_delta()), more=not stream.delivered)

    async def send(self, response: Response | shapes.Json) -> None:
        if isinstance(response, dict):
            response = JSONResponse(response)
        self._started, request = True, self.request  # A failure to serialize still gets a status.
        self._writing_since = time.monotonic()
        await response(request.scope, request.receive, self._send)

    async def send_events(self, events: bytes, more: bool) -> None:
        if self._started and more and not events:  # Tokens that are held back end no silence.
            return
        self._writing_since = time.monotonic()
        self._silent_since = math.inf
        if not self._started:  # Headers wait for an event, so an earlier error has its status.
            self._started = self._streams = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
            )
        await self._send(_body(events, more))
        self._writing_since = math.inf
        self._silent_since = time.monotonic() if more else math.inf


def error_response(error: RequestError, body: ErrorBody = shapes.request_error_body) -> Response:
    return JSONResponse(body(error), error.http_status, error.headers)


def with_bearer_key(headers: Headers) -> Mapping[str, str]:
    """Anthropic's clients send their key as x-api-key. It counts if there is no bearer token."""
    if "x-api-key" not in headers or "authorization" in headers:
        return headers
    return {**headers, "authorization": f"Bearer {headers['x-api-key']}"}


def _body(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
