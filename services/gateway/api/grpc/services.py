"""The public gRPC services."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from google.rpc import status_pb2
from grpc_status import rpc_status

from triptych.protos.v1 import admin_pb2 as admin
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.config.topology import AUTO
from triptych.services.gateway.api.grpc.reader import CANCELLATION_SECONDS, GrpcReader, M
from triptych.services.gateway.call import Call, Calls
from triptych.services.gateway.catalog.view import ModelView
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.request.errors import RequestError, internal, invalid
from triptych.services.gateway.tasks import registry as tasks
from triptych.services.gateway.tasks.realtime import RealtimeTranscriber
from triptych.services.runtime.server import GrpcContext

log = logging.getLogger(__name__)

INFERENCE = api.DESCRIPTOR.services_by_name["Inference"]
ADMIN = admin.DESCRIPTOR.services_by_name["Admin"]

# gRPC raises this from a write to a call that has been cancelled, before it cancels the handler.
DISCONNECT = (grpc.aio.InternalError,)

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"


class Caller(NamedTuple):
    headers: dict[str, str]  # The call's metadata.
    models: ModelView  # Those that its tenant may use.


@contextlib.asynccontextmanager
async def authorized(
    calls: Calls, context: GrpcContext, as_admin: bool = False
) -> AsyncIterator[Caller]:
    """Checks the caller's key, and gives errors their details."""
    headers = {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}
    try:
        tenant = calls.tenants.authorize(headers.get("authorization", ""), as_admin)
        try:
            yield Caller(headers, calls.models.view(tenant.models))
        except (RequestError, grpc.aio.BaseError):
            raise
        except Exception:  # gRPC itself would send the exception's text to the client.
            log.exception("A call failed.")
            raise internal() from None
    except RequestError as error:
        status = status_pb2.Status(code=error.grpc_code.value[0], message=str(error))
        detail = api.ErrorDetail(
            reason=error.reason,
            field=error.field,
            missing_media=error.missing_media,
            draining=error.draining,
        )
        status.details.add().Pack(detail)
        metadata = [*rpc_status.to_status(status).trailing_metadata, *error.headers.items()]
        await context.abort(error.grpc_code, str(error), tuple(metadata))


@contextlib.asynccontextmanager
async def admitted(calls: Calls, context: GrpcContext) -> AsyncIterator[Call]:
    """Authorizes and admits a gRPC call that carries one request."""
    async with (
        authorized(calls, context) as caller,
        calls.begin(caller.headers, DISCONNECT) as call,
    ):
        yield call


def serialize(message: Message) -> bytes:
    return message.SerializeToString()


def unary_handler(method: Callable[[Any, GrpcContext], Awaitable[Message]]) -> Handler:
    """Makes a handler for a unary method, which reads its request only once it is admitted.

    The request is declared as a stream. That is the same on the wire, and gRPC leaves it unread.
    """
    return grpc.stream_unary_rpc_method_handler(method, None, serialize)


def streaming_handler(method: Callable[[Any, GrpcContext], Awaitable[None]]) -> Handler:
    """Makes a handler for a method that streams its responses with `context.write`.

    It takes no generator, which gRPC would leave unclosed when the client cancels.
    """
    return grpc.stream_stream_rpc_method_handler(method, None, serialize)


def authorized_handler(
    calls: Calls,
    kind: type[M],
    method: Callable[[M, ModelView], Awaitable[Message]],
    as_admin: bool = False,
) -> Handler:
    """Makes a handler for a unary method that runs no task, and so needs a key but no admission."""

    async def handle(request: M, context: GrpcContext) -> Message:
        async with authorized(calls, context, as_admin) as caller:
            return await method(request, caller.models)

    return grpc.unary_unary_rpc_method_handler(handle, kind.FromString, serialize)


class InferenceApi:
    """The gRPC service triptych.v1.Inference."""

    def __init__(self, calls: Calls, reader: GrpcReader) -> None:
        self._calls = calls
        self._reader = reader

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            **{task.rpc: self._unary(task) for task in tasks.TASKS if task.rpc},
            "GenerateStream": streaming_handler(self._generate_stream),
            "TranscribeStream": streaming_handler(self._transcribe_stream),
            "GetModelInfo": authorized_handler(
                self._calls,
                api.GetModelInfoRequest,
                lambda request, models: models.info(request.model),
            ),
        }
        return grpc.method_handlers_generic_handler(INFERENCE.full_name, methods)

    def _unary(self, task: tasks.TaskEntry[Any, Any, Message]) -> Handler:
        kind = GetMessageClass(INFERENCE.methods_by_name[task.rpc].input_type)

        async def handle(_: object, context: GrpcContext) -> Message:
            async with admitted(self._calls, context) as call:
                return await call.run(task, await self._reader.read(context, call.ticket, kind))

        return unary_handler(handle)

    async def _generate_stream(self, _: object, context: GrpcContext) -> None:
        async with admitted(self._calls, context) as call:
            request = await self._reader.read(context, call.ticket, api.GenerateRequest)
            stream = await call.run(tasks.GENERATE_STREAM, request)
            first = await stream.next_delta()
            first.resume_token = stream.resume_token()
            await call.ticket.client_io(context.write(first))
            while not stream.delivered:
                await call.ticket.client_io(context.write(await stream.next_delta()))

    async def _transcribe_stream(self, _: object, context: GrpcContext) -> None:
        async with admitted(self._calls, context) as call:
            first = await self._reader.read(context, call.ticket, api.AudioChunk)
            for name in ("audio", "timestamps"):
                if getattr(first.options, name):
                    raise invalid(f"options.{name}", "is not for a stream")
            transcriber = await call.run(tasks.TRANSCRIBE_REALTIME, first.options)

            async def chunks() -> AsyncIterator[bytes]:
                yield first.pcm
                while (data := await call.ticket.client_io(context.read())) is not grpc.aio.EOF:
                    yield (await self._reader.parse(data, call.ticket, api.AudioChunk)).pcm

            realtime = RealtimeTranscriber(transcriber, first.sample_rate or 16_000)
            await realtime.run(
                chunks(), lambda update: call.ticket.client_io(context.write(update))
            )
            # The audio's end may have been a cancellation, which must not count as `ok`.
            await asyncio.sleep(CANCELLATION_SECONDS)


def admin_handler(gateway: Gateway) -> grpc.GenericRpcHandler:
    """Serves the gRPC service triptych.v1.Admin."""

    def handler(kind: type[M], method: Callable[[M], Awaitable[Message]]) -> Handler:
        return authorized_handler(
            gateway.calls, kind, lambda request, _: method(request), as_admin=True
        )

    async def scale(request: admin.ScaleRequest) -> admin.ScaleReply:
        if not (request.auto or request.HasField("replicas")):
            raise invalid("size", "set replicas, or auto to true")
        size = AUTO if request.auto else request.replicas
        await gateway.scale(request.pool, size, request.source)
        return admin.ScaleReply()

    async def unload_adapter(request: admin.UnloadAdapterRequest) -> admin.UnloadAdapterReply:
        await gateway.models.unload_adapter(request.name)
        return admin.UnloadAdapterReply()

    methods = {
        "Status": handler(admin.StatusRequest, lambda _: gateway.status()),
        "Scale": handler(admin.ScaleRequest, scale),
        "LoadAdapter": handler(
            admin.LoadAdapterRequest,
            lambda asked: gateway.models.load_adapter(asked.name, asked.source, asked.model),
        ),
        "UnloadAdapter": handler(admin.UnloadAdapterRequest, unload_adapter),
    }
    return grpc.method_handlers_generic_handler(ADMIN.full_name, methods)
