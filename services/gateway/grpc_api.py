"""The public gRPC services."""

import contextlib
from collections.abc import AsyncIterator

from google.rpc import status_pb2
from grpc_status import rpc_status

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.errors import RequestError
from triptych.services.gateway.gateway import Gateway
from triptych.services.hosting import Context


@contextlib.asynccontextmanager
async def _typed_errors(context: Context) -> AsyncIterator[None]:
    try:
        yield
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
        async with _typed_errors(context), self._gateway.generate(request) as generation:
            return await generation.whole()

    async def GenerateStream(  # type: ignore[override]
        self, request: api.GenerateRequest, context: Context
    ) -> None:
        # Not a generator, which gRPC would leave unclosed when the client cancels.
        async with _typed_errors(context), self._gateway.generate(request) as generation:
            while not generation.delivered:
                await context.write(await generation.next_piece())

    async def GetModelInfo(self, request: api.GetModelInfoRequest, _: Context) -> api.ModelInfo:
        return self._gateway.model_info()


class AdminApi(admin_pb2_grpc.AdminServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Status(self, request: admin_pb2.StatusRequest, _: Context) -> admin_pb2.ClusterStatus:
        return await self._gateway.status()
