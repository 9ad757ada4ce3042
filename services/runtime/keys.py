"""The keys in variables or their files, and how a call carries one. No key is ever in a config."""

import ipaddress
import os
from pathlib import Path
from typing import TYPE_CHECKING

from triptych.runners.interface.errors import SetupError

if TYPE_CHECKING:  # The client imports this file, and installs without the config.
    from triptych.services.config.settings import ClusterSettings

API_KEY = "TRIPTYCH_API_KEY"
ADMIN_KEY = "TRIPTYCH_ADMIN_KEY"
CLUSTER_TOKEN = "TRIPTYCH_CLUSTER_TOKEN"
# Each file of this folder overrules the variable of its name. Kubernetes renews the files of a
# mounted Secret, but never a pod's variables.
SECRETS_FOLDER = "TRIPTYCH_SECRETS_FOLDER"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def may_have_no_key(settings: "ClusterSettings") -> bool:
    return is_loopback(settings.host) or settings.allow_no_key


def require_key(settings: "ClusterSettings", variable: str = API_KEY) -> None:
    has_tenants = variable == API_KEY and bool(settings.tenants)
    has_keys = has_tenants or listed_keys(variable)
    if not (has_keys or may_have_no_key(settings)):
        raise SetupError(
            f"anyone who can reach {settings.host} could use this server; "
            f"set {variable}, or pass --allow-no-key (allow_no_key in a config)"
        )


def secret_file(variable: str) -> Path | None:
    """Returns the path of the file that overrules a variable. The file may not exist."""
    folder = os.environ.get(SECRETS_FOLDER)
    return Path(folder, variable) if folder else None


def split_keys(text: str) -> tuple[str, ...]:
    """A variable may list several keys, so that one can change without a gap."""
    return tuple(dict.fromkeys(text.replace(",", " ").split()))


def listed_keys(variable: str) -> tuple[str, ...]:
    """Returns the present keys of a variable's file, or else of the variable. Raises SetupError."""
    if path := secret_file(variable):
        try:
            return split_keys(path.read_text("utf-8-sig", errors="replace"))
        except FileNotFoundError:
            pass
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
    return split_keys(os.environ.get(variable, ""))


def client_key(variable: str) -> str | None:
    return next(iter(listed_keys(variable)), None)


def bearer_metadata(key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {key}"),) if key else ()


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
