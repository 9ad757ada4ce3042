"""The keys in the environment, and how a call carries one. No key is ever in a config."""

import ipaddress
import os

from triptych.runners.interface.errors import SetupError
from triptych.services.config.settings import ClusterSettings

API_KEY = "TRIPTYCH_API_KEY"
ADMIN_KEY = "TRIPTYCH_ADMIN_KEY"
CLUSTER_TOKEN = "TRIPTYCH_CLUSTER_TOKEN"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_key(settings: ClusterSettings, variable: str = API_KEY) -> None:
    has_tenants = variable == API_KEY and bool(settings.tenants)
    has_keys = has_tenants or listed_keys(variable)
    if not (has_keys or is_loopback(settings.host) or settings.allow_no_key):
        raise SetupError(
            f"anyone who can reach {settings.host} could use this server; "
            f"set {variable}, or pass --allow-no-key (allow_no_key in a config)"
        )


def listed_keys(variable: str) -> tuple[str, ...]:
    """A variable may list several keys, so that one can change without a gap."""
    return tuple(os.environ.get(variable, "").replace(",", " ").split())


def client_key(variable: str) -> str | None:
    return next(iter(listed_keys(variable)), None)


def bearer_metadata(key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {key}"),) if key else ()


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
