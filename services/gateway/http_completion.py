"""One completion over HTTP, from its body to its last event."""

import asyncio
import contextlib

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from triptych.protos.v1.inference_pb2 import GenerateRequest
from triptych.services.gateway import openai_response as shapes
from triptych.services.gateway.admission import SMALL_BYTES, Ticket
from triptych.services.gateway.call import Call
from triptych.services.gateway.errors import RequestError
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.openai_request import (
    Body,
    ChatBody,
    TextBody,
    TokenizeBody,
    read_body,
)
from triptych.services.gateway.reply import Reply
from triptych.services.gateway.structure import check_json
from triptych.services.settings import Limits

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
LAST_WORD_SECONDS = 1  # For the error that ends a stream, whose client may have stopped reading.


class CompletionResponse(Response):
    """Reads and generates while it is sent, and stops as soon as the client is gone."""

    def __init__(
        self, gateway: Gateway, limits: Limits, kind: type[ChatBody | TextBody | TokenizeBody]
    ) -> None:
        super().__init__()
        self._gateway, self._limits, self._kind = gateway, limits, kind
        self._started = self._streams = self._include_usage = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            async with self._gateway.admit(request.headers) as call:
                body = bytearray()
                await call.with_client(_read_body(request, call.ticket, body))
                answering = asyncio.create_task(self._answer(call, body, request, send))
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
            events = shapes.event(shapes.request_error_body(error)) + shapes.END_OF_STREAM
            with contextlib.suppress(TimeoutError):
                if self._streams:
                    await asyncio.wait_for(send(_body(events, more=False)), LAST_WORD_SECONDS)

    def _parse(self, body: bytearray) -> GenerateRequest:
        """Empties the body, since the request has all that is needed of it."""
        check_json(body, self._limits)
        fields = read_body(self._kind, body)
        body.clear()
        if isinstance(fields, Body):
            self._streams, self._include_usage = fields.stream, fields.stream_options.include_usage
        return fields.to_request()

    async def _read(self, body: bytearray) -> GenerateRequest:
        large = len(body) > SMALL_BYTES
        return await asyncio.to_thread(self._parse, body) if large else self._parse(body)

    async def _answer(self, call: Call, body: bytearray, request: Request, send: Send) -> None:
        if self._kind is TokenizeBody:
            tokens = await call.tokenize(await self._read(body))
            context = self._gateway.model.info().context_length
            fields = {"count": len(tokens), "max_model_len": context, "tokens": tokens}
            return await self._send_whole(call, fields, request, send)
        reply = await call.begin(await self._read(body))
        shape = shapes.TextCompletion if self._kind is TextBody else shapes.Completion
        completion = shape(reply.id, self._gateway.model.info().name, self._include_usage)
        if self._streams:
            return await self._stream(call, reply, completion, send)
        await self._send_whole(call, completion.whole(await reply.whole()), request, send)

    async def _send_whole(
        self, call: Call, fields: shapes.Json, request: Request, send: Send
    ) -> None:
        self._started = True
        await call.with_client(JSONResponse(fields)(request.scope, request.receive, send))

    async def _stream(self, call: Call, reply: Reply, shape: shapes.Completion, send: Send) -> None:
        while not reply.delivered:
            events = shape.events(await reply.next_piece())
            if not self._started:  # Only now, so that any earlier error has its own status.
                self._started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
                )
            await call.with_client(send(_body(events, more=not reply.delivered)))


def _body(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


async def _read_body(request: Request, ticket: Ticket, body: bytearray) -> None:
    ticket.reserve(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        if len(body) + len(chunk) > ticket.bytes:
            ticket.reserve(len(body) + len(chunk))
        body += chunk
