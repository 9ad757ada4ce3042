"""KServe's v2 protocol over gRPC, for Triton's clients."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from triptych import __version__
from triptych.protos.internal import kserve_pb2 as kserve
from triptych.services.config.settings import Limits
from triptych.services.gateway.api.grpc import services as rpc
from triptych.services.gateway.api.grpc.reader import GrpcReader
from triptych.services.gateway.api.kserve.tensors import FINAL, INPUTS, OUTPUTS, InferExchange
from triptych.services.gateway.call import ClientCall
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.pipeline.response_stream import ResponseStream
from triptych.services.gateway.request.complexity import peek_text
from triptych.services.gateway.request.errors import RequestError, invalid
from triptych.services.runtime.server import GrpcContext

SERVICE = "inference.GRPCInferenceService"


class KserveApi:
    def __init__(self, gateway: Gateway, reader: GrpcReader, limits: Limits) -> None:
        self._gateway, self._reader, self._limits = gateway, reader, limits

    def handler(self) -> grpc.GenericRpcHandler:
        def fact(tell: Callable[[], Message]) -> Any:
            async def answer(*_: object) -> Message:
                return tell()

            return rpc.unary_handler(answer)

        def about_model(
            answer: Callable[[kserve.ModelName, GrpcContext], Awaitable[Message]],
        ) -> Any:
            return grpc.unary_unary_rpc_method_handler(
                answer, kserve.ModelName.FromString, rpc.serialize
            )

        methods = {
            "ServerLive": fact(lambda: kserve.Verdict(holds=True)),
            "ServerReady": fact(lambda: kserve.Verdict(holds=self._gateway.ready())),
            "ServerMetadata": fact(
                lambda: kserve.ServerMetadata(name="triptych", version=__version__)
            ),
            "ModelReady": about_model(self._model_ready),
            "ModelMetadata": about_model(self._model_metadata),
            "ModelInfer": rpc.unary_handler(self._infer),
            "ModelStreamInfer": rpc.streaming_handler(self._stream),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _model_ready(self, model: kserve.ModelName, context: GrpcContext) -> Message:
        async with rpc.authorized(self._gateway, context):
            info = await self._gateway.model.full_info()
            known = model.name in (info.name, *info.adapters)
            return kserve.Verdict(holds=known and self._gateway.ready())

    async def _model_metadata(self, model: kserve.ModelName, context: GrpcContext) -> Message:
        async with rpc.authorized(self._gateway, context):
            await self._gateway.model.adapters.find(model.name)
        inputs, outputs = (
            [kserve.Tensor(name=name, datatype=kind, shape=[-1]) for name, kind in tensors.items()]
            for tensors in (INPUTS, OUTPUTS)
        )
        return kserve.ModelMetadata(
            name=model.name, versions=["1"], platform="triptych", inputs=inputs, outputs=outputs
        )

    async def _begin(self, call: ClientCall, exchange: InferExchange) -> ResponseStream:
        with self._gateway.model.in_use():  # An upgrade must not close it during the look-up.
            await self._gateway.model.adapters.find(exchange.model)
        return await call.begin(exchange.request)

    async def _infer(self, _: object, context: GrpcContext) -> Message:
        async with rpc.admitted(self._gateway, context) as call:
            message = await self._reader.read(context, call.ticket, kserve.InferRequest)
            if (exchange := InferExchange(message, self._limits)).streams:
                raise invalid("stream", "needs the streaming call")
            reply = await self._begin(call, exchange)
            return next(exchange.responses(await reply.whole(), reply.usage.prompt_tokens))

    async def _stream(self, _: object, context: GrpcContext) -> None:
        """A stream carries any number of requests at once, and each fails alone."""
        send = partial(_send, context, asyncio.Lock())
        async with (
            rpc.authorized(self._gateway, context) as headers,
            asyncio.TaskGroup() as requests,
        ):
            while (data := await context.read()) is not grpc.aio.EOF:
                entered = asyncio.Event()
                requests.create_task(self._answer(data, headers, entered, send))
                await (
                    entered.wait()
                )  # So that all but one of a stream's messages are accounted for.

    async def _answer(
        self,
        data: bytes,
        headers: Mapping[str, str],
        entered: asyncio.Event,
        send: Callable[[kserve.StreamResponse], Awaitable[None]],
    ) -> None:
        try:
            async with self._gateway.admit(headers, rpc.DISCONNECT) as call:
                message = await self._reader.parse(data, call.ticket, kserve.InferRequest)
                entered.set()
                reply = await self._begin(call, exchange := InferExchange(message, self._limits))
                while not reply.delivered:
                    piece = await (reply.next_piece() if exchange.streams else reply.whole())
                    for response in exchange.responses(piece, reply.usage.prompt_tokens):
                        await call.with_client(send(kserve.StreamResponse(response=response)))
        except RequestError as error:
            failed = kserve.InferResponse(id=peek_text(data, kserve.InferRequest.ID_FIELD_NUMBER))
            failed.parameters[FINAL].flag = True
            await send(kserve.StreamResponse(error_message=str(error), response=failed))
        finally:
            entered.set()


async def _send(context: GrpcContext, turn: asyncio.Lock, response: kserve.StreamResponse) -> None:
    async with turn:
        await context.write(response)
