"""The last resort: reads over a replica's own gRPC port, the one that peers are sure to reach."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc
import numpy as np

from triptych.connectors.channels import ChannelConfig
from triptych.connectors.transports.exports import Exports, read_checked
from triptych.connectors.transports.interface import (
    Memory,
    Region,
    TransportError,
    piece_bytes,
    pieces,
)
from triptych.protos.internal import transport_pb2, transport_pb2_grpc


class GrpcTransport(transport_pb2_grpc.MemoryServicer):
    name = "grpc"

    def __init__(self, exports: Exports, channel_config: ChannelConfig) -> None:
        self._exports = exports
        self._channel_config = channel_config

    def export(self, memory: Memory) -> bytes:
        return b""

    async def Read(
        self, request: transport_pb2.ReadRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> transport_pb2.ReadReply:
        def read() -> transport_pb2.ReadReply:
            data = read_checked(self._exports.find(request.key), request.offset, request.size)
            return transport_pb2.ReadReply(data=data.tobytes())

        try:
            return await asyncio.to_thread(read)
        except TransportError as error:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))

    def connect(self, offer: transport_pb2.MemoryOffer, target: Memory) -> "GrpcConnection":
        return GrpcConnection(self._channel_config, offer, target)

    def close(self) -> None:
        """The replica's server is not this transport's to stop."""


class GrpcConnection:
    def __init__(self, config: ChannelConfig, offer: transport_pb2.MemoryOffer, target: Memory):
        self._config = config
        self._offer = offer
        self._target = target
        self._channel = config.open_with(grpc, offer.address)

    def read(self, regions: Sequence[Region]) -> None:
        stub = transport_pb2_grpc.MemoryStub(self._channel)
        config = self._config
        for source, target, size in pieces(regions, piece_bytes(self._offer, self._target)):
            request = transport_pb2.ReadRequest(key=self._offer.key, offset=source, size=size)
            try:
                data = stub.Read(request, config.silence_seconds, config.metadata).data
            except grpc.RpcError as error:
                raise TransportError(error.details()) from None
            if len(data) != size:
                raise TransportError(f"got {len(data)} bytes of {size}")
            self._target.write(target, np.frombuffer(data, np.uint8))

    def close(self) -> None:
        self._channel.close()

    abort = close
