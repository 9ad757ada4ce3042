"""One chat completion over HTTP, from its body to its last event."""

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
from triptych.services.gateway.generation import Generation
from triptych.services.gateway.openai_request import read_chat_body
from triptych.services.gateway.structure import check_json
from triptych.services.settings import Limits

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
LAST_WORD_SECONDS = 1  # For the error that ends a stream, whose client may have stopped reading.


class ChatResponse(Response):
    """Reads and generates while it is sent, and stops as soon as the client is gone."""

    def __init__(self, gateway: Gateway, limits: Limits) -> None:
        super().__init__()
        self._gateway, self._limits = gateway, limits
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
        chat = read_chat_body(body)
        body.clear()
        self._streams, self._include_usage = chat.stream, chat.stream_options.include_usage
        return chat.to_request()

    async def _answer(self, call: Call, body: bytearray, request: Request, send: Send) -> None:
        large = len(body) > SMALL_BYTES
        generation = await call.begin(
            await asyncio.to_thread(self._parse, body) if large else self._parse(body)
        )
        model = self._gateway.model.info().name
        completion = shapes.Completion(generation.id, model, self._include_usage)
        if self._streams:
            return await self._stream(call, generation, completion, send)
        response = JSONResponse(completion.whole(await generation.whole()))
        self._started = True
        await call.with_client(response(request.scope, request.receive, send))

    async def _stream(
        self, call: Call, generation: Generation, shape: shapes.Completion, send: Send
    ) -> None:
        while not generation.delivered:
            events = shape.events(await generation.next_piece())
            if not self._started:  # Only now, so that any earlier error has its own status.
                self._started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
                )
            await call.with_client(send(_body(events, more=not generation.delivered)))


def _body(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


async def _read_body(request: Request, ticket: Ticket, body: bytearray) -> None:
    ticket.reserve(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        if len(body) + len(chunk) > ticket.bytes:
            ticket.reserve(len(body) + len(chunk))
        body += chunk
