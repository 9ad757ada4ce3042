"""The commands' line to a gateway."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import grpc
import typer

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc
from triptych.runners.errors import SetupError
from triptych.services.settings import GRPC_PORT, LOOPBACK

LOCAL_GATEWAY = f"{LOOPBACK}:{GRPC_PORT}"
Address = Annotated[str, typer.Option(help="The gateway's gRPC address.", metavar="HOST:PORT")]


@contextlib.contextmanager
def connect(address: str) -> Iterator[grpc.Channel]:
    """A failed call becomes a SetupError."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(address, options) as channel:
        try:
            yield channel
        except grpc.RpcError as error:
            # The gateway's own errors carry details.
            if error.code() is grpc.StatusCode.UNAVAILABLE and not error.trailing_metadata():
                raise SetupError(f"no gateway answers at {address}; see `triptych serve`") from None
            raise SetupError(error.details()) from None


def cluster_status(address: str) -> admin_pb2.ClusterStatus:
    with connect(address) as channel:
        return admin_pb2_grpc.AdminStub(channel).Status(admin_pb2.StatusRequest(), timeout=20)
