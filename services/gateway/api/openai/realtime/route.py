"""The route /v1/realtime: checks a WebSocket's handshake, admits its call, and runs its session."""

from fastapi import FastAPI
from starlette.datastructures import Headers, QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from triptych.protos.v1.inference_pb2 import ErrorDetail
from triptych.services.gateway.api.http.auth import check_access, with_bearer_key
from triptych.services.gateway.api.http.reply_headers import new_timeline
from triptych.services.gateway.api.http.websocket import (
    EventSocket,
    SocketClosedError,
    check_origin,
)
from triptych.services.gateway.api.openai.realtime.events import error_event
from triptych.services.gateway.api.openai.realtime.session import Session
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.request import errors
from triptych.services.runtime.keys import is_loopback

PATH = "/v1/realtime"
# JavaScript cannot give a WebSocket headers, so OpenAI's SDK offers these two subprotocols.
SUBPROTOCOL = "realtime"
KEY_SUBPROTOCOL = "openai-insecure-api-key."


def add_upgrade_hint(app: FastAPI) -> None:
    @app.get(PATH, include_in_schema=False)
    async def not_upgraded() -> None:
        cause = f"{PATH} is a WebSocket; a proxy in front must pass on the Upgrade header"
        raise errors.invalid("", cause)


def with_realtime(http_app: ASGIApp, gateway: Gateway) -> ASGIApp:
    """Answers every WebSocket, and leaves other requests to `http_app`."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await _serve(gateway, scope, receive, send)
        else:
            await http_app(scope, receive, send)

    return app


async def _serve(gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> None:
    calls = gateway.calls
    headers = _headers_with_key(scope)
    timeline = new_timeline(calls.gateway_id, headers)
    socket = EventSocket(receive, send, timeline)
    if scope["path"] != PATH:
        cause = f"the only WebSocket here is {PATH}"
        return await socket.refuse(errors.RequestError(ErrorDetail.REASON_NOT_FOUND, cause))
    try:
        check_access(PATH, headers, calls.tenants, is_loopback(calls.settings.host))
        check_origin(headers)
    except errors.RequestError as error:
        gateway.request_log.record_denied(timeline, error)
        return await socket.refuse(error)
    try:
        async with calls.begin(headers, (SocketClosedError,), timeline) as call:
            session = Session(calls, call, socket, headers.get("authorization", ""))
            model = QueryParams(scope["query_string"]).get("model", "")
            if model or len(call.models.slots) <= 1:  # Otherwise an event may name it.
                await session.use_model(model)
            subprotocol = SUBPROTOCOL if SUBPROTOCOL in scope["subprotocols"] else None
            await socket.accept(call.ticket, call.result.reply_headers, subprotocol)
            await session.run()
        if calls.draining:  # The call has lost nothing, so it is recorded as `ok`.
            raise errors.draining()
    except SocketClosedError:
        pass
    except errors.RequestError as error:
        if socket.is_accepted:
            await socket.close(error, error_event(error))
        else:
            await socket.refuse(error)


def _headers_with_key(scope: Scope) -> Headers:
    """Returns the headers with the key as a bearer token, wherever the client put it."""
    headers = dict(with_bearer_key(Headers(scope=scope)))
    for subprotocol in scope["subprotocols"]:
        if subprotocol.startswith(KEY_SUBPROTOCOL):
            key = subprotocol.removeprefix(KEY_SUBPROTOCOL)
            headers.setdefault("authorization", f"Bearer {key}")
    return Headers(headers)
