"""Decides which HTTP requests may come in, before their bodies are read."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from triptych.protos.v1.inference_pb2 import ErrorDetail
from triptych.services.gateway.api.openai.call import error_response, with_bearer_key
from triptych.services.gateway.api.routes import error_body_for
from triptych.services.gateway.request.errors import RequestError, check_key
from triptych.services.runtime.keys import Keys, is_loopback

# These routes expose no user's data. Every other route needs a key, if the server has any.
OPEN_ROUTES = ("/", "/metrics", "/health", "/version", "/openapi.json")
OPEN_PREFIXES = ("/health/", "/page/")
ADMIN_ROUTES = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")  # As vLLM names them.


class AuthMiddleware:
    """Checks API keys, and guards a server without any against cross-site requests."""

    def __init__(self, app: ASGIApp, keys: Keys, host: str) -> None:
        self._app, self._keys = app, keys
        # By DNS rebinding, a web page can point its own name at 127.0.0.1 and so share our origin.
        # With an API key that gains it nothing, and a proxy in front may use any host name.
        self._checks_host = is_loopback(host) and not keys.api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope["path"], Headers(scope=scope))
        except RequestError as error:
            await error_response(error, error_body_for(scope["path"]))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        is_admin = path.startswith("/admin/") or path in ADMIN_ROUTES
        is_open = path in OPEN_ROUTES or path.startswith(OPEN_PREFIXES)
        if not is_open:
            check_key(self._keys, with_bearer_key(headers).get("authorization", ""), is_admin)
        if not self._keys.api and origin and origin.partition("://")[2] != host:
            raise _forbidden("pages of other sites may not call a server that has no API key")
        # Browsers name no origin when they only read, so admin routes are checked without one.
        if self._checks_host and (origin or is_admin) and not _is_local(host):
            raise _forbidden("without an API key, this server answers only to loopback names")


def _is_local(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _forbidden(cause: str) -> RequestError:
    return RequestError(ErrorDetail.REASON_FORBIDDEN, cause)
