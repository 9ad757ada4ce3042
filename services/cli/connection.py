"""Connects commands to a gateway, and turns failed calls into one-line errors."""

import contextlib
import os
import re
import ssl
from collections.abc import Iterator
from typing import Annotated

import typer

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc
from triptych.runners.interface.errors import SetupError
from triptych.services.client.clients import TLS_SCHEME, Client, open_channel
from triptych.services.client.errors import TriptychError, UnavailableError, typed_errors
from triptych.services.config.settings import join_address
from triptych.services.runtime.keys import ADMIN_KEY, bearer_metadata, client_key

HTTP_URL = re.compile(r"https?://|[^/]+:\d+/", re.IGNORECASE)
CA_VARIABLE = "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
NEEDS_GRPC = "give --address the gateway's gRPC address, as HOST:PORT"


def grpc_address(address: str) -> str:
    """Commands speak gRPC. Given a server's HTTP URL, this asks it for that port."""
    if not HTTP_URL.match(address):
        return address
    import httpx

    try:
        url = httpx.URL(address if "://" in address else f"http://{address}")
    except httpx.InvalidURL as error:
        raise SetupError(f"--address is not a URL: {error}") from None
    is_tls = url.scheme == "https"
    origin = f"{url.scheme}://{url.netloc.decode()}"
    try:
        trust = ssl.create_default_context(cafile=os.environ.get(CA_VARIABLE)) if is_tls else False
        # gRPC will use no proxy, so neither does this.
        reply = httpx.get(f"{origin}/version", verify=trust, trust_env=False, timeout=20)
    except (httpx.HTTPError, OSError, ValueError, OverflowError) as error:
        hint = f"see `triptych serve`, or {NEEDS_GRPC}"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            hint = "its certificate is not trusted"
        raise SetupError(f"no gateway answers at {origin}; {hint}") from None
    try:
        ports = reply.json()
        grpc_port = int(ports["grpc_port"])
        http_port = int(ports["http_port"])
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"{origin} does not name a gRPC port; {NEEDS_GRPC}") from None
    # Behind a proxy or a mapped port, that number on this host could be another server's.
    if http_port != (url.port or (443 if is_tls else 80)):
        cause = f"{origin} is forwarded to a gateway whose own gRPC port is {grpc_port}"
        raise SetupError(f"{cause}; {NEEDS_GRPC}")
    return (TLS_SCHEME if is_tls else "") + join_address(url.host, grpc_port)


Address = Annotated[
    str,
    typer.Option(
        help="The server's URL, or its gRPC address, with grpcs:// first for TLS.",
        metavar="URL|HOST:PORT",
        callback=grpc_address,
    ),
]


@contextlib.contextmanager
def _one_line_errors(address: str) -> Iterator[None]:
    try:
        with typed_errors():
            yield
    except TriptychError as error:
        if isinstance(error, UnavailableError) and not error.code:  # A gateway would give a code.
            tls = any(word in str(error) for word in ("andshake", "erification"))
            hint = "see `triptych serve`, or put http:// first if that is its HTTP port"
            if tls:
                hint = "its certificate is not trusted"
            raise SetupError(f"no gateway answers at {address}; {hint}") from None
        raise SetupError(str(error)) from None


@contextlib.contextmanager
def open_client(address: str) -> Iterator[Client]:
    """Yields the Python client. A failed call becomes a SetupError."""
    with Client(address) as client, _one_line_errors(address):
        yield client


@contextlib.contextmanager
def admin_stub(address: str) -> Iterator[admin_pb2_grpc.AdminStub]:
    """Yields a stub of the Admin service. A failed call becomes a SetupError."""
    with open_channel(address) as channel, _one_line_errors(address):
        yield admin_pb2_grpc.AdminStub(channel)


def credentials(variable: str) -> tuple[tuple[str, str], ...]:
    return bearer_metadata(client_key(variable))


def cluster_status(address: str) -> admin_pb2.ClusterStatus:
    with admin_stub(address) as admin:
        return admin.Status(admin_pb2.StatusRequest(), timeout=20, metadata=credentials(ADMIN_KEY))
