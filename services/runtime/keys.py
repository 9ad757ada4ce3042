"""The keys that callers must show. They come from the environment, never from a config."""

import hmac
import ipaddress
import os
from dataclasses import dataclass, field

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
    if not (is_loopback(settings.host) or settings.allow_no_key or _listed(variable)):
        raise SetupError(
            f"anyone who can reach {settings.host} could use this server; "
            f"set {variable}, or pass --allow-no-key (allow_no_key in a config)"
        )


def _listed(variable: str) -> tuple[str, ...]:
    return tuple(os.environ.get(variable, "").replace(",", " ").split())


def client_key(variable: str) -> str | None:
    return next(iter(_listed(variable)), None)


def bearer_metadata(key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {key}"),) if key else ()


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


@dataclass(frozen=True)
class Keys:
    """A server's keys. Each variable may list several, so that a key can change without a gap."""

    api: tuple[str, ...] = field(repr=False)
    admin: tuple[str, ...] = field(repr=False)

    @classmethod
    def from_environment(cls) -> "Keys":
        return cls(_listed(API_KEY), _listed(ADMIN_KEY))

    def tenant(self, authorization: str, cache_per_key: bool | None) -> str:
        """Whose caches an admitted call uses. "" is those of a server with one key or none.

        Among several keys, none gets "": it may hold what others have sent, and a key's place in
        the list is no identity.
        """
        if cache_per_key is None:
            cache_per_key = len(set(self.api)) > 1
        return bearer_token(authorization) if cache_per_key else ""

    def rejection_reason(self, authorization: str, admin: bool) -> str | None:
        """Why an authorization header is refused, if it is. With API keys and no admin key,
        nobody is an administrator."""
        accepted = self.admin if admin else self.api
        variable = ADMIN_KEY if admin else API_KEY
        if not accepted:
            closed = admin and self.api
            return f"administration is off, since the server has no {variable}" if closed else None
        given = bearer_token(authorization).encode(errors="replace")
        if any(hmac.compare_digest(given, key.encode()) for key in accepted):
            return None
        return f"the key is missing or wrong; send the server's {variable} as a bearer token"
