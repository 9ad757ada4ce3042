"""The gateway's HTTP routes: OpenAI's and Anthropic's APIs, health, metrics and the status page."""

import asyncio
import functools
import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from triptych import __version__
from triptych.protos.v1.inference_pb2 import ModelInfo
from triptych.runners.interface.task import Task
from triptych.services.config.settings import Settings
from triptych.services.gateway.api.http_auth import AuthMiddleware
from triptych.services.gateway.api.openai import response as shapes
from triptych.services.gateway.api.openai.call import HttpCall, error_response
from triptych.services.gateway.api.openapi import describe
from triptych.services.gateway.api.page.routes import add_status_page
from triptych.services.gateway.api.routes import POST_ROUTES, error_body_for
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.observability.metrics import GatewayCollector
from triptych.services.gateway.request.errors import RequestError, internal


def build_app(gateway: Gateway, settings: Settings) -> ASGIApp:
    others = _other_routes(gateway)
    add_status_page(others, gateway, settings.limits)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        """Inference bypasses FastAPI, whose layers each wrap the sending of every token."""
        if scope["method"] == "POST" and (found := POST_ROUTES.get(scope["path"])):
            request, error_body = Request(scope, receive), error_body_for(scope["path"])
            await HttpCall(gateway, settings.limits, request, send, error_body).run(found.handler)
        else:
            await others(scope, receive, send)

    # So that FastAPI answers another method with 405, and redirects a path with a final slash.
    for path in POST_ROUTES:
        others.post(path, include_in_schema=False)(lambda: None)
    return AuthMiddleware(route, gateway.keys, settings.host)


def _other_routes(gateway: Gateway) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's documentation pages load scripts from a CDN.
    started, description = int(time.time()), functools.cache(lambda: describe(app))
    collector = GatewayCollector(gateway.known_status, gateway.metrics)

    def model_card(info: ModelInfo, name: str) -> shapes.Json:
        card = {"id": name, "object": "model", "created": started, "owned_by": "triptych"}
        parent = info.name if name in info.adapters else None
        return card | {"max_model_len": info.context_length, "parent": parent}

    @app.get("/v1/models")
    async def models() -> Response:
        served = [slot.current for slot in gateway.models.slots.values() if slot.current]
        cards = []
        for model in served:
            info = await model.full_info()
            cards += [model_card(info, name) for name in (*model.settings.names, *info.adapters)]
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        info = await gateway.models.info(name)
        return JSONResponse(model_card(info, name or info.name))

    @app.get("/tokenizer_info")
    async def tokenizer_info(model: str = "") -> Response:
        await gateway.models.adapter(slot := await gateway.models.find(model, Task.GENERATE), model)
        (served := slot.serving()).check_task(Task.GENERATE)
        return JSONResponse(served.chat.tokenizer_config)

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return JSONResponse(await asyncio.to_thread(description))

    @app.get("/health/live")
    async def live() -> Response:
        return JSONResponse({"live": True})

    @app.get("/health")
    @app.get("/health/ready")
    async def ready(model: str = "") -> Response:
        # These routes take no key, so a wrong name is not told the right ones.
        slots = gateway.models.slots.values()
        slot = next((each for each in slots if model in (each.key, *each.settings.names)), None)
        ready = bool(slot) and gateway.ready(slot) if model else gateway.ready()
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    @app.get("/health/accepting")
    async def accepting() -> Response:
        accepting = gateway.accepting()
        return JSONResponse({"accepting": accepting}, 200 if accepting else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        """Starlette raises the error again once this is sent, and so uvicorn logs it."""
        return error_response(internal("the gateway failed; its log has the cause"))

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        body = shapes.error_body(error.status_code, error.detail)
        return JSONResponse(body, error.status_code, error.headers)

    return app
