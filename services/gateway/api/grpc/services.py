"""The public gRPC services."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message
from google.rpc import status_pb2
from grpc_status import rpc_status

from triptych.protos.v1 import admin_pb2, admin_pb2_grpc
from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.task import Task
from triptych.services.config.topology import AUTO
from triptych.services.gateway.api.grpc.reader import CANCELLATION_SECONDS, GrpcReader, M
from triptych.services.gateway.call import ClientCall
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.request.errors import RequestError, check_key, invalid
from triptych.services.gateway.tasks.realtime import RealtimeTranscriber
from triptych.services.gateway.tasks.transcribe import Transcriber
from triptych.services.runtime.server import GrpcContext

INFERENCE = api.DESCRIPTOR.services_by_name["Inference"].full_name
ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name

# gRPC raises this from a write to a call that has been cancelled, before it cancels the handler.
DISCONNECT = grpc.aio.InternalError

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"


@contextlib.asynccontextmanager
async def authorized(
    gateway: Gateway, context: GrpcContext, admin: bool = False
) -> AsyncIterator[dict[str, str]]:
    """Checks the caller's key, yields the call's metadata, and gives errors their details."""
    headers = {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}
    try:
        check_key(gateway.keys, headers.get("authorization", ""), admin)
        yield headers
    except RequestError as error:
        status = status_pb2.Status(code=error.grpc_code.value[0], message=str(error))
        detail = api.ErrorDetail(
            reason=error.reason, field=error.field, missing_media=error.missing_media
        )
        status.details.add().Pack(detail)
        metadata = [*rpc_status.to_status(status).trailing_metadata, *error.headers.items()]
        await context.abort(error.grpc_code, str(error), tuple(metadata))


@contextlib.asynccontextmanager
async def admitted(gateway: Gateway, context: GrpcContext) -> AsyncIterator[ClientCall]:
    """Authorizes and admits a gRPC call that carries one request."""
    async with authorized(gateway, context) as headers, gateway.admit(headers, DISCONNECT) as call:
        yield call


def serialize(message: Message) -> bytes:
    return message.SerializeToString()


def unary_handler(answer: Callable[[Any, GrpcContext], Awaitable[Message]]) -> Handler:
    """Requests are declared as streams, which is the same on the wire. gRPC then leaves it to us
    to read them, once they are admitted."""
    return grpc.stream_unary_rpc_method_handler(answer, None, serialize)


def streaming_handler(answer: Callable[[Any, GrpcContext], Awaitable[None]]) -> Handler:
    """It takes no generator, which gRPC would leave unclosed when the client cancels."""
    return grpc.stream_stream_rpc_method_handler(answer, None, serialize)


class InferenceApi:
    def __init__(self, gateway: Gateway, reader: GrpcReader) -> None:
        self._gateway, self._reader = gateway, reader

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "Generate": self._unary(api.GenerateRequest, _generate),
            "GenerateStream": streaming_handler(self._stream),
            "Tokenize": self._unary(api.GenerateRequest, ClientCall.tokenize),
            "Encode": self._unary(api.EncodeRequest, ClientCall.encode),
            "Transcribe": self._unary(api.TranscribeRequest, ClientCall.transcribe),
            "TranscribeStream": streaming_handler(self._transcribe_stream),
            "Embed": self._unary(api.EmbedRequest, ClientCall.embed),
            "GetModelInfo": unary_handler(self._model_info),
        }
        return grpc.method_handlers_generic_handler(INFERENCE, methods)

    def _unary(
        self, kind: type[M], answer: Callable[[ClientCall, M], Awaitable[Message]]
    ) -> Handler:
        async def handle(_: object, context: GrpcContext) -> Message:
            async with admitted(self._gateway, context) as call:
                return await answer(call, await self._reader.read(context, call.ticket, kind))

        return unary_handler(handle)

    async def _stream(self, _: object, context: GrpcContext) -> None:
        async with admitted(self._gateway, context) as call:
            request = await self._reader.read(context, call.ticket, api.GenerateRequest)
            reply = await call.begin(request)
            while not reply.delivered:
                await call.with_client(context.write(await reply.next_piece()))

    async def _transcribe_stream(self, _: object, context: GrpcContext) -> None:
        reader = self._reader
        async with admitted(self._gateway, context) as call:
            first = await reader.read(context, call.ticket, api.AudioChunk)
            for name in ("audio", "timestamps"):
                if getattr(first.options, name):
                    raise invalid(f"options.{name}", "is not for a stream")
            model, ctx = await call.enter(first.options, Task.REALTIME)

            async def chunks() -> AsyncIterator[bytes]:
                yield first.pcm
                while (data := await call.with_client(context.read())) is not grpc.aio.EOF:
                    yield (await reader.parse(data, call.ticket, api.AudioChunk)).pcm

            realtime = RealtimeTranscriber(
                Transcriber(model.speech, first.options, ctx), first.sample_rate or 16_000
            )
            await realtime.run(chunks(), lambda update: call.with_client(context.write(update)))
            await call.answer(asyncio.sleep(CANCELLATION_SECONDS))

    async def _model_info(self, _: object, context: GrpcContext) -> api.ModelInfo:
        async with authorized(self._gateway, context):
            return await self._gateway.model.full_info()


async def _generate(call: ClientCall, request: api.GenerateRequest) -> api.GenerateResponse:
    return await (await call.begin(request)).whole()


class AdminApi(admin_pb2_grpc.AdminServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Status(
        self, request: admin_pb2.StatusRequest, context: GrpcContext
    ) -> admin_pb2.ClusterStatus:
        async with authorized(self._gateway, context, admin=True):
            return await self._gateway.status()

    async def Scale(
        self, request: admin_pb2.ScaleRequest, context: GrpcContext
    ) -> admin_pb2.ScaleReply:
        async with authorized(self._gateway, context, admin=True):
            if not (request.auto or request.HasField("replicas")):
                raise invalid("size", "set replicas, or auto to true")
            await self._gateway.scale(request.pool, AUTO if request.auto else request.replicas)
            return admin_pb2.ScaleReply()

    async def LoadAdapter(
        self, request: admin_pb2.LoadAdapterRequest, context: GrpcContext
    ) -> admin_pb2.AdapterInfo:
        async with authorized(self._gateway, context, admin=True):
            return await self._gateway.model.adapters.load(request.name, request.source)

    async def UnloadAdapter(
        self, request: admin_pb2.UnloadAdapterRequest, context: GrpcContext
    ) -> admin_pb2.UnloadAdapterReply:
        async with authorized(self._gateway, context, admin=True):
            await self._gateway.model.adapters.unload(request.name)
            return admin_pb2.UnloadAdapterReply()
