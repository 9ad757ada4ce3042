"""The gateway's HTTP routes: OpenAI's API, adapters, health, metrics and the status page."""

import time
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from triptych.services.config.settings import Settings
from triptych.services.gateway.api.http_auth import AuthMiddleware
from triptych.services.gateway.api.openai import completions, embeddings, transcriptions
from triptych.services.gateway.api.openai import response as shapes
from triptych.services.gateway.api.openai.call import HttpCall, HttpHandler, error_response
from triptych.services.gateway.api.openai.request import AdapterBody, ChatBody, TextBody
from triptych.services.gateway.api.page.routes import add_status_page
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.request.errors import RequestError


async def _load_adapter(http: HttpCall) -> None:
    body = await http.read(AdapterBody, lambda body: body)
    info = await http.call.finish(http.gateway.model.adapters.load(body.lora_name, body.lora_path))
    await http.send({"name": info.name, "digest": info.digest, "parts": list(info.parts)})


async def _unload_adapter(http: HttpCall) -> None:
    body = await http.read(AdapterBody, lambda body: body)
    await http.call.finish(http.gateway.model.adapters.unload(body.lora_name))
    await http.send({"name": body.lora_name})


POST_ROUTES: dict[str, HttpHandler] = {
    "/v1/chat/completions": partial(completions.complete, ChatBody),
    "/v1/completions": partial(completions.complete, TextBody),
    "/v1/audio/transcriptions": partial(transcriptions.transcribe, False),
    "/v1/audio/translations": partial(transcriptions.transcribe, True),
    "/v1/embeddings": embeddings.embed,
    "/tokenize": completions.tokenize,
    "/encode": completions.encode,
    "/v1/load_lora_adapter": _load_adapter,
    "/v1/unload_lora_adapter": _unload_adapter,
}


def build_app(gateway: Gateway, settings: Settings) -> ASGIApp:
    others = _other_routes(gateway)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        """Inference bypasses FastAPI, whose layers each wrap the sending of every token."""
        if scope["method"] == "POST" and (handler := POST_ROUTES.get(scope["path"])):
            await HttpCall(gateway, settings.limits, Request(scope, receive), send).run(handler)
        else:
            await others(scope, receive, send)

    # So that FastAPI answers another method with 405, and redirects a path with a final slash.
    for path in POST_ROUTES:
        others.post(path)(lambda: None)
    return AuthMiddleware(route, gateway.keys, settings.host)


def _other_routes(gateway: Gateway) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's documentation pages load scripts from a CDN.
    add_status_page(app, gateway)
    started = int(time.time())

    def model_card(name: str) -> shapes.Json:
        info = gateway.model.info()
        card = {"id": name, "object": "model", "created": started, "owned_by": "triptych"}
        parent = None if name == info.name else info.name
        return card | {"max_model_len": info.context_length, "parent": parent}

    @app.get("/v1/models")
    async def models() -> Response:
        info = await gateway.model.full_info()
        cards = list(map(model_card, [info.name, *info.adapters]))
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        await gateway.model.adapters.find(name)
        return JSONResponse(model_card(name or gateway.model.info().name))

    @app.get("/health/live")
    async def live() -> Response:
        return JSONResponse({"live": True})

    @app.get("/health")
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
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        body = shapes.error_body(error.status_code, error.detail)
        return JSONResponse(body, error.status_code, error.headers)

    return app
