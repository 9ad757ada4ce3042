"""The public gRPC services."""

import contextlib
from collections.abc import AsyncIterator

from google.rpc import status_pb2
from grpc_status import rpc_status

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.errors import RequestError, check_key, invalid
from triptych.services.gateway.gateway import Gateway
from triptych.services.hosting import Context
from triptych.services.topology import AUTO


@contextlib.asynccontextmanager
async def _admitted(
    gateway: Gateway, context: Context, admin: bool = False
) -> AsyncIterator[dict[str, str]]:
    """Checks the caller's key, yields the call's metadata, and gives errors their details."""
    headers = {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}
    try:
        check_key(gateway.keys, headers.get("authorization", ""), admin)
        yield headers
    except RequestError as error:
        status = status_pb2.Status(code=error.grpc_code.value[0], message=str(error))
        status.details.add().Pack(api.ErrorDetail(reason=error.reason, field=error.field))
        metadata = rpc_status.to_status(status).trailing_metadata
        await context.abort(error.grpc_code, str(error), metadata)


class InferenceApi(inference_pb2_grpc.InferenceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(
        self, request: api.GenerateRequest, context: Context
    ) -> api.GenerateResponse:
        async with (
            _admitted(self._gateway, context) as headers,
            self._gateway.generate(request, headers) as generation,
        ):
            return await generation.whole()

    async def GenerateStream(  # type: ignore[override]
        self, request: api.GenerateRequest, context: Context
    ) -> None:
        # Not a generator, which gRPC would leave unclosed when the client cancels.
        async with (
            _admitted(self._gateway, context) as headers,
            self._gateway.generate(request, headers) as generation,
        ):
            while not generation.delivered:
                await context.write(await generation.next_piece())

    async def GetModelInfo(
        self, request: api.GetModelInfoRequest, context: Context
    ) -> api.ModelInfo:
        async with _admitted(self._gateway, context):
            return self._gateway.model.info()


class AdminApi(admin_pb2_grpc.AdminServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Status(
        self, request: admin_pb2.StatusRequest, context: Context
    ) -> admin_pb2.ClusterStatus:
        async with _admitted(self._gateway, context, admin=True):
            return await self._gateway.status()

    async def Scale(
        self, request: admin_pb2.ScaleRequest, context: Context
    ) -> admin_pb2.ScaleReply:
        async with _admitted(self._gateway, context, admin=True):
            if not (request.auto or request.HasField("replicas")):
                raise invalid("size", "set replicas, or auto to true")
            await self._gateway.scale(request.pool, AUTO if request.auto else request.replicas)
            return admin_pb2.ScaleReply()
