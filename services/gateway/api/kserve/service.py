"""KServe's v2 protocol over gRPC, for Triton's clients."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import grpc
from google.protobuf.message import Message

from triptych import __version__
from triptych.protos.internal import kserve_pb2 as kserve
from triptych.services.gateway.api.grpc import services as rpc
from triptych.services.gateway.api.grpc.reader import GrpcReader
from triptych.services.gateway.api.kserve.tensors import FINAL, INPUTS, OUTPUTS, InferExchange
from triptych.services.gateway.call import Call
from triptych.services.gateway.catalog.view import ModelView
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.request.complexity import peek_text
from triptych.services.gateway.request.errors import RequestError, invalid
from triptych.services.gateway.tasks.registry import GENERATE_STREAM
from triptych.services.runtime.server import GrpcContext

SERVICE = "inference.GRPCInferenceService"

Send = Callable[[kserve.StreamResponse], Awaitable[None]]


class KserveApi:
    """The gRPC service inference.GRPCInferenceService."""

    def __init__(self, gateway: Gateway, reader: GrpcReader) -> None:
        self._gateway = gateway
        self._calls = gateway.calls
        self._reader = reader

    def handler(self) -> grpc.GenericRpcHandler:
        def about_server(respond: Callable[[], Message]) -> rpc.Handler:
            async def handle(*_: object) -> Message:
                return respond()

            return rpc.unary_handler(handle)

        metadata = kserve.ServerMetadata(name="triptych", version=__version__)
        methods = {
            "ServerLive": about_server(lambda: kserve.BoolResponse(value=True)),
            "ServerReady": about_server(lambda: kserve.BoolResponse(value=self._gateway.ready())),
            "ServerMetadata": about_server(lambda: metadata),
            "ModelReady": rpc.authorized_handler(self._calls, kserve.ModelName, self._model_ready),
            "ModelMetadata": rpc.authorized_handler(
                self._calls, kserve.ModelName, self._model_metadata
            ),
            "ModelInfer": rpc.unary_handler(self._infer),
            "ModelStreamInfer": rpc.streaming_handler(self._stream_infer),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _model_ready(self, model: kserve.ModelName, models: ModelView) -> Message:
        try:
            slot = await models.resolve(model.name)
        except RequestError:
            return kserve.BoolResponse(value=False)
        return kserve.BoolResponse(value=bool(model.name) and self._gateway.ready(slot))

    async def _model_metadata(self, model: kserve.ModelName, models: ModelView) -> Message:
        await models.resolve(model.name)
        return kserve.ModelMetadata(
            name=model.name,
            versions=["1"],
            platform="triptych",
            inputs=_described(INPUTS),
            outputs=_described(OUTPUTS),
        )

    async def _generate(self, call: Call, exchange: InferExchange) -> ResponseStream:
        """Checks the request's model too, whose name an adapter's may have replaced."""
        await call.models.resolve(exchange.model, GENERATE_STREAM.needs)
        return await call.run(GENERATE_STREAM, exchange.request)

    async def _infer(self, _: object, context: GrpcContext) -> Message:
        async with rpc.admitted(self._calls, context) as call:
            message = await self._reader.read(context, call.ticket, kserve.InferRequest)
            exchange = InferExchange(message, self._calls.intake.limits)
            if exchange.streams:
                raise invalid("stream", "needs the streaming call")
            stream = await self._generate(call, exchange)
            return next(exchange.responses(await stream.whole(), stream.usage.prompt_tokens))

    async def _stream_infer(self, _: object, context: GrpcContext) -> None:
        """Serves a stream of any number of concurrent requests, each of which fails alone."""
        send = partial(_send, context, asyncio.Lock())
        async with rpc.authorized(self._calls, context) as caller:
            try:
                async with asyncio.TaskGroup() as tasks:
                    while (data := await context.read()) is not grpc.aio.EOF:
                        parsed = asyncio.Event()
                        tasks.create_task(self._infer_in_stream(data, caller.headers, parsed, send))
                        # Waiting keeps all but one of its messages within the budget of bytes.
                        await parsed.wait()
            except* rpc.DISCONNECT:
                pass  # The client has gone, which is no failure of the gateway's.

    async def _infer_in_stream(
        self, data: bytes, headers: Mapping[str, str], parsed: asyncio.Event, send: Send
    ) -> None:
        try:
            async with self._calls.begin(headers, rpc.DISCONNECT) as call:
                message = await self._reader.parse(data, call.ticket, kserve.InferRequest)
                parsed.set()
                exchange = InferExchange(message, self._calls.intake.limits)
                stream = await self._generate(call, exchange)
                while not stream.delivered:
                    output = await (stream.next_delta() if exchange.streams else stream.whole())
                    for response in exchange.responses(output, stream.usage.prompt_tokens):
                        await call.ticket.client_io(send(kserve.StreamResponse(response=response)))
        except RequestError as error:
            failed = kserve.InferResponse(id=peek_text(data, kserve.InferRequest.ID_FIELD_NUMBER))
            failed.parameters[FINAL].flag = True
            await send(kserve.StreamResponse(error_message=str(error), response=failed))
        finally:
            parsed.set()


def _described(tensors: Mapping[str, str]) -> list[kserve.Tensor]:
    return [kserve.Tensor(name=name, datatype=kind, shape=[-1]) for name, kind in tensors.items()]


async def _send(context: GrpcContext, lock: asyncio.Lock, response: kserve.StreamResponse) -> None:
    async with lock:
        await context.write(response)
