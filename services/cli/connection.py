"""Connects commands to a gateway, and turns failed calls into one-line errors."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc
from triptych.runners.interface.errors import SetupError
from triptych.services.client.clients import Client, open_channel
from triptych.services.client.errors import TriptychError, UnavailableError, typed_errors
from triptych.services.runtime.keys import ADMIN_KEY, bearer_metadata, client_key

Address = Annotated[
    str,
    typer.Option(help="The gateway's gRPC address; grpcs:// first for TLS.", metavar="HOST:PORT"),
]


@contextlib.contextmanager
def _one_line_errors(address: str) -> Iterator[None]:
    try:
        with typed_errors():
            yield
    except TriptychError as error:
        if isinstance(error, UnavailableError) and not error.code:  # A gateway would give a code.
            tls = any(word in str(error) for word in ("andshake", "erification"))
            hint = "its certificate is not trusted" if tls else "see `triptych serve`"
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
