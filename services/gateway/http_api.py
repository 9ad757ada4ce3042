"""The HTTP routes."""

import asyncio
import time
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from triptych.connectors.channels import MAX_MESSAGE_BYTES
from triptych.protos.v1.inference_pb2 import ErrorDetail
from triptych.services.gateway import openai_response as shapes
from triptych.services.gateway.errors import RequestError
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.generation import Generation
from triptych.services.gateway.guard import Guard
from triptych.services.gateway.openai_request import ChatBody, read_chat_body
from triptych.services.gateway.status_page import add_status_page
from triptych.services.settings import Settings

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def build_app(gateway: Gateway, settings: Settings) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its documentation pages load scripts from a CDN.
    app.add_middleware(Guard, keys=gateway.keys, host=settings.host)
    add_status_page(app, gateway)
    started = int(time.time())

    def model_card() -> shapes.Json:
        info = gateway.model.info()
        card = {"id": info.name, "object": "model", "created": started, "owned_by": "triptych"}
        return card | {"max_model_len": info.context_length}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return ChatResponse(gateway, read_chat_body(await _read_body(request)), request.headers)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        gateway.check_model(name)
        return JSONResponse(model_card())

    @app.get("/health/live")
    async def live() -> Response:
        return JSONResponse({"live": True})

    @app.get("/health/ready")
    async def ready() -> Response:
        ready = gateway.ready()
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    @app.get("/health/accepting")
    async def accepting() -> Response:
        accepting = gateway.accepting()
        return JSONResponse({"accepting": accepting}, 200 if accepting else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return JSONResponse(shapes.request_error_body(error), error.http_status)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        body = shapes.error_body(error.status_code, error.detail)
        return JSONResponse(body, error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def gone(_: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    return app


async def _read_body(request: Request) -> bytearray:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    async for chunk in request.stream():
        body += chunk
        if max(declared, len(body)) > MAX_MESSAGE_BYTES:
            cause = f"the request is larger than {MAX_MESSAGE_BYTES >> 20} MiB"
            raise RequestError(ErrorDetail.REASON_REQUEST_TOO_LARGE, cause)
    return body


class ChatResponse(Response):
    """Generates while it is sent, and stops as soon as the client is gone, streaming or not."""

    def __init__(self, gateway: Gateway, body: ChatBody, headers: Mapping[str, str]) -> None:
        super().__init__()
        self._request_headers = headers
        self._gateway, self._request = gateway, body.to_request()
        self._streams, self._include_usage = body.stream, body.stream_options.include_usage
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        # The body has been read, so the only message left to come is the disconnection.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._gateway.generate(self._request, self._request_headers) as generation:
                model = self._gateway.model.info().name
                completion = shapes.Completion(generation.id, model, self._include_usage)
                if self._streams:
                    await self._stream(generation, completion, send)
                else:
                    response = JSONResponse(completion.whole(await generation.whole()))
                    await response(scope, receive, send)
        except RequestError as error:
            if not self._started:
                raise
            events = shapes.event(shapes.request_error_body(error)) + shapes.END_OF_STREAM
            await send({"type": "http.response.body", "body": events})

    async def _stream(self, generation: Generation, shape: shapes.Completion, send: Send) -> None:
        while not generation.delivered:
            events = shape.events(await generation.next_piece())
            if not self._started:  # Only now, so that any earlier error has its own status.
                self._started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
                )
            more = not generation.delivered
            await send({"type": "http.response.body", "body": events, "more_body": more})
