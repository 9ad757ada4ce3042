"""The HTTP routes."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from triptych.services.gateway import openai_response as shapes
from triptych.services.gateway.errors import RequestError
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.guard import Guard
from triptych.services.gateway.http_completion import CompletionResponse
from triptych.services.gateway.openai_request import ChatBody, TextBody, TokenizeBody
from triptych.services.gateway.status_page import add_status_page
from triptych.services.settings import Settings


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
    async def chat() -> Response:
        return CompletionResponse(gateway, settings.limits, ChatBody)

    @app.post("/v1/completions")
    async def complete() -> Response:
        return CompletionResponse(gateway, settings.limits, TextBody)

    @app.post("/tokenize")
    async def tokenize() -> Response:
        return CompletionResponse(gateway, settings.limits, TokenizeBody)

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
        return JSONResponse(shapes.request_error_body(error), error.http_status, error.headers)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        body = shapes.error_body(error.status_code, error.detail)
        return JSONResponse(body, error.status_code, error.headers)

    return app
