"""Decides which HTTP requests may come in, before their bodies are read."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from triptych.protos.v1.inference_pb2 import ErrorDetail
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.tenants.registry import TenantRegistry
from triptych.services.gateway.tenants.tenant import Tenant
from triptych.services.runtime.keys import is_loopback

# These routes expose no user's data. Every other route needs a key, if the server has any.
OPEN_ROUTES = ("/", "/metrics", "/health", "/version", "/openapi.json")
OPEN_PREFIXES = ("/health/", "/page/")
ADMIN_ROUTES = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")  # As vLLM names them.


def check_access(
    path: str, headers: Headers, tenants: TenantRegistry, on_loopback: bool
) -> Tenant | None:
    """Returns the caller's tenant, or None on a route that needs no key. Raises RequestError."""
    is_admin = path.startswith("/admin/") or path in ADMIN_ROUTES
    tenant = None
    if path not in OPEN_ROUTES and not path.startswith(OPEN_PREFIXES):
        tenant = tenants.authorize(with_bearer_key(headers).get("authorization", ""), is_admin)
    if not tenants.needs_key:  # A web page has no key, and a proxy in front may use any host name.
        _check_same_site(headers, is_admin, on_loopback)
    return tenant


def _check_same_site(headers: Headers, is_admin: bool, on_loopback: bool) -> None:
    """Guards a server without keys against cross-site requests."""
    host = headers.get("host", "")
    origin = headers.get("origin")
    if origin and origin.partition("://")[2] != host:
        raise _forbidden("pages of other sites may not call a server that has no API key")
    # By DNS rebinding, a web page can point its own name at 127.0.0.1 and so share our origin.
    # Browsers name no origin when they only read, so admin routes are checked without one.
    if on_loopback and (origin or is_admin) and not _is_local(host):
        raise _forbidden("without an API key, this server answers only to loopback names")


def with_bearer_key(headers: Headers) -> Mapping[str, str]:
    """Anthropic's clients send their key as x-api-key. It counts if there is no bearer token."""
    if "x-api-key" not in headers or "authorization" in headers:
        return headers
    return {**headers, "authorization": f"Bearer {headers['x-api-key']}"}


def _is_local(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _forbidden(cause: str) -> RequestError:
    return RequestError(ErrorDetail.REASON_FORBIDDEN, cause)
