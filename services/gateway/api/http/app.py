"""The gateway's HTTP application: access, the POST routes, health, metrics and errors."""

import asyncio
import functools
from collections.abc import Mapping
from difflib import SequenceMatcher

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from triptych import __version__
from triptych.services.config.settings import Settings
from triptych.services.gateway.api.http.auth import check_access
from triptych.services.gateway.api.http.call import HttpCall
from triptych.services.gateway.api.http.exchange import Exchange, error_body
from triptych.services.gateway.api.http.openapi import describe
from triptych.services.gateway.api.http.reply_headers import new_timeline, with_reply_headers
from triptych.services.gateway.api.http.routes import Routes, error_response
from triptych.services.gateway.api.http.unread_body import discarding_unread_bodies
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.media.stored_files import state_failure
from triptych.services.gateway.observability.metrics import GatewayCollector, UsageCollector
from triptych.services.gateway.request.errors import RequestError, internal
from triptych.services.runtime.keys import is_loopback
from triptych.services.runtime.state import StateError

NEAREST_ROUTES = 3
MAX_PATH_LENGTH = 100  # So much of an unknown path is compared and quoted.


def build_app(
    gateway: Gateway, routes: Routes, others: FastAPI, body_limits: Mapping[str, int]
) -> ASGIApp:
    """Serves the POST `routes`, and leaves every other request to `others`, which it completes.

    `body_limits` has the most bytes in a body, for each path that has a limit of its own.
    """
    _add_probes(others, gateway)
    _add_descriptions(others, routes, gateway.calls.settings)
    _add_error_handlers(others, routes)
    on_loopback = is_loopback(gateway.calls.settings.host)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        """Inference bypasses FastAPI, whose layers each wrap the sending of every token."""
        request = Request(scope, receive)
        path = scope["path"]
        timeline = new_timeline(gateway.calls.gateway_id, request.headers)
        is_call = scope["method"] == "POST" and path in routes
        try:
            # Routes read the tenant as `request.auth`.
            scope["auth"] = check_access(path, request.headers, gateway.calls.tenants, on_loopback)
        except RequestError as error:
            if is_call:
                gateway.request_log.record_denied(timeline, error)
            above = (route.exchange for own, route in routes.items() if path.startswith(own))
            response = error_response(error, next(above, Exchange))
            return await response(scope, receive, with_reply_headers(send, timeline))
        if is_call:
            await HttpCall(gateway.calls, routes[path], request, send, timeline).run()
        else:
            await others(scope, receive, with_reply_headers(send, timeline))

    return discarding_unread_bodies(app, gateway.calls.settings.limits, body_limits)


def _add_descriptions(app: FastAPI, routes: Routes, settings: Settings) -> None:
    description = functools.cache(lambda: describe(app, routes))
    # So that FastAPI answers another method with 405, and redirects a path with a final slash.
    for path in routes:
        app.post(path, include_in_schema=False)(lambda: None)

    @app.get("/version")
    async def version() -> Response:
        # By these, a command that is given this server's URL finds its gRPC port.
        ports = {"grpc_port": settings.grpc_port, "http_port": settings.http_port}
        return JSONResponse({"version": __version__} | ports)

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return JSONResponse(await asyncio.to_thread(description))


def _add_probes(app: FastAPI, gateway: Gateway) -> None:
    collector = GatewayCollector(gateway.known_status, gateway.models.metrics)
    usage_collector = UsageCollector(gateway.models.metrics)

    @app.get("/health/live")
    async def live() -> Response:
        return JSONResponse({"live": True})

    @app.get("/health")
    @app.get("/health/ready")
    async def ready(model: str = "") -> Response:
        # These routes take no key, so a wrong name is not told the right ones.
        slot = gateway.models.named(model)
        ready = bool(slot) and gateway.ready(slot) if model else gateway.ready()
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    @app.get("/health/accepting")
    async def accepting() -> Response:
        accepting = gateway.accepting()
        return JSONResponse({"accepting": accepting}, 200 if accepting else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    @app.get("/admin/metrics")
    async def usage_metrics() -> Response:
        return Response(generate_latest(usage_collector), media_type=CONTENT_TYPE_LATEST)


def _add_error_handlers(app: FastAPI, routes: Routes) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(StateError)
    async def no_storage(_: Request, error: StateError) -> Response:
        return error_response(state_failure(error))

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        """Starlette raises the error again once this is sent, and so uvicorn logs it."""
        return error_response(internal())

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        cause = error.detail
        if error.status_code in (404, 405):
            cause = _nearest_routes(app, routes, request.method, request.scope["path"])
        return JSONResponse(error_body(error.status_code, cause), error.status_code, error.headers)


def _nearest_routes(app: FastAPI, routes: Routes, method: str, path: str) -> str:
    """It names only routes that /openapi.json lists, since some paths get here with no key."""
    known = [("POST", each) for each in routes]
    for route in app.routes:
        if isinstance(route, APIRoute) and route.include_in_schema:
            known += [(each, route.path_format) for each in route.methods or ()]
    path = path[:MAX_PATH_LENGTH]
    known.sort(key=lambda each: -SequenceMatcher(None, path, each[1]).ratio())
    nearest = ", ".join(" ".join(each) for each in known[:NEAREST_ROUTES])
    return f"there is no {method} {path!r}; the nearest are {nearest}. /openapi.json lists all."
