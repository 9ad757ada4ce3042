"""The commands' line to a gateway."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import grpc
import typer

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc
from triptych.runners.interface.errors import SetupError
from triptych.services.client.clients import LOCAL_GATEWAY, open_channel
from triptych.services.runtime.keys import ADMIN_KEY, bearer_metadata, client_key

__all__ = ["LOCAL_GATEWAY", "Address", "cluster_status", "connect", "credentials"]

Address = Annotated[
    str,
    typer.Option(help="The gateway's gRPC address; grpcs:// first for TLS.", metavar="HOST:PORT"),
]


@contextlib.contextmanager
def connect(address: str) -> Iterator[grpc.Channel]:
    """A failed call becomes a SetupError."""
    with open_channel(address) as channel:
        try:
            yield channel
        except grpc.RpcError as error:
            # The gateway's own errors carry details.
            if error.code() is grpc.StatusCode.UNAVAILABLE and not error.trailing_metadata():
                tls = any(word in (error.details() or "") for word in ("andshake", "erification"))
                hint = "its certificate is not trusted" if tls else "see `triptych serve`"
                raise SetupError(f"no gateway answers at {address}; {hint}") from None
            raise SetupError(error.details()) from None


def credentials(variable: str) -> tuple[tuple[str, str], ...]:
    return bearer_metadata(client_key(variable))


def cluster_status(address: str) -> admin_pb2.ClusterStatus:
    with connect(address) as channel:
        stub, request = admin_pb2_grpc.AdminStub(channel), admin_pb2.StatusRequest()
        return stub.Status(request, timeout=20, metadata=credentials(ADMIN_KEY))
