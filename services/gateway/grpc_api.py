"""The public gRPC services."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.rpc import status_pb2
from grpc_status import rpc_status

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.errors import RequestError, check_key, invalid
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.grpc_reader import GrpcReader
from triptych.services.hosting import Context
from triptych.services.settings import Limits
from triptych.services.topology import AUTO

INFERENCE = api.DESCRIPTOR.services_by_name["Inference"].full_name
ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name


@contextlib.asynccontextmanager
async def _authorised(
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
        metadata = [*rpc_status.to_status(status).trailing_metadata, *error.headers.items()]
        await context.abort(error.grpc_code, str(error), tuple(metadata))


class InferenceApi:
    def __init__(self, gateway: Gateway, limits: Limits) -> None:
        self._gateway, self._reader = gateway, GrpcReader(limits)

    def handler(self) -> grpc.GenericRpcHandler:
        """Requests are declared as streams, which is the same on the wire. gRPC then leaves it to
        us to read them, once they are admitted."""
        write = api.GenerateResponse.SerializeToString
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Generate": grpc.stream_unary_rpc_method_handler(self._generate, None, write),
            "GenerateStream": grpc.stream_stream_rpc_method_handler(self._stream, None, write),
            "Tokenize": grpc.stream_unary_rpc_method_handler(
                self._tokenize, None, api.TokenizeResponse.SerializeToString
            ),
            "GetModelInfo": grpc.stream_unary_rpc_method_handler(
                self._model_info, None, api.ModelInfo.SerializeToString
            ),
        }
        return grpc.method_handlers_generic_handler(INFERENCE, methods)

    async def _generate(self, _: object, context: Context) -> api.GenerateResponse:
        gateway = self._gateway
        async with _authorised(gateway, context) as headers, gateway.admit(headers) as call:
            reply = await call.begin(await self._reader.read(context, call.ticket))
            return await reply.whole()

    async def _stream(self, _: object, context: Context) -> None:
        # Not a generator, which gRPC would leave unclosed when the client cancels.
        gateway = self._gateway
        async with _authorised(gateway, context) as headers, gateway.admit(headers) as call:
            reply = await call.begin(await self._reader.read(context, call.ticket))
            while not reply.delivered:
                await call.with_client(context.write(await reply.next_piece()))

    async def _tokenize(self, _: object, context: Context) -> api.TokenizeResponse:
        gateway = self._gateway
        async with _authorised(gateway, context) as headers, gateway.admit(headers) as call:
            tokens = await call.tokenize(await self._reader.read(context, call.ticket))
            return api.TokenizeResponse(token_ids=tokens)

    async def _model_info(self, _: object, context: Context) -> api.ModelInfo:
        async with _authorised(self._gateway, context):
            return self._gateway.model.info()


class AdminApi(admin_pb2_grpc.AdminServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Status(
        self, request: admin_pb2.StatusRequest, context: Context
    ) -> admin_pb2.ClusterStatus:
        async with _authorised(self._gateway, context, admin=True):
            return await self._gateway.status()

    async def Scale(
        self, request: admin_pb2.ScaleRequest, context: Context
    ) -> admin_pb2.ScaleReply:
        async with _authorised(self._gateway, context, admin=True):
            if not (request.auto or request.HasField("replicas")):
                raise invalid("size", "set replicas, or auto to true")
            await self._gateway.scale(request.pool, AUTO if request.auto else request.replicas)
            return admin_pb2.ScaleReply()
