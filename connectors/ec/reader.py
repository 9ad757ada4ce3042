"""Brings an embedding into an LM replica's memory, by the shortest way that works."""

import asyncio
import contextlib
import logging
import math

import grpc
import torch
from torch import Tensor

from triptych.connectors import codec
from triptych.connectors.channels import ChannelPool
from triptych.connectors.ec import chunks
from triptych.connectors.ec.device_heap import DeviceHeap
from triptych.connectors.ec.interface import EcConnector
from triptych.connectors.ec.outbox import EmbeddingOutbox
from triptych.connectors.ec.store import StoreConnector
from triptych.connectors.transports.heap import HostHeap
from triptych.connectors.transports.interface import Bytes, TransportError
from triptych.connectors.transports.selection import Transports
from triptych.protos.internal import encoder_pb2_grpc, store_pb2

log = logging.getLogger(__name__)


class EmbeddingReader:
    """A tensor that it returns lies where it was read to, and nobody may write to it."""

    def __init__(
        self,
        ec: EcConnector,
        transports: Transports,
        heap: HostHeap,
        device_heap: DeviceHeap | None,
    ) -> None:
        self.own_outbox: EmbeddingOutbox | None = None  # That of an encoder in this replica.
        self._ec = ec
        self._heap = heap
        self._device_heap = device_heap
        self._address = transports.address
        self._channels = ChannelPool(transports.channel_config)
        self._metadata = transports.channel_config.metadata

    async def read(self, mm_hash: bytes, encoder: str) -> Tensor | None:
        """Reads from the encoder at this address, if one is given, or else from the store."""
        if encoder and (embedding := await self._from_encoder(mm_hash, encoder)) is not None:
            return embedding
        if isinstance(self._ec, StoreConnector):
            return await decode(mm_hash, await self._ec.pull_into(self._heap, mm_hash))
        return await decode(mm_hash, await self._ec.pull(mm_hash))

    async def _from_encoder(self, mm_hash: bytes, address: str) -> Tensor | None:
        if self.own_outbox and address == self._address:
            return self.own_outbox.take(mm_hash)
        stub = encoder_pb2_grpc.EmbeddingsStub(await self._channels.get(address))
        if self._device_heap:
            with contextlib.suppress(grpc.aio.AioRpcError, TransportError):
                embedding = await self._from_device(stub, mm_hash, self._device_heap)
                if embedding is not None:
                    return embedding
        entry = await chunks.pull(stub.Pull, self._metadata, mm_hash, self._heap)
        return await decode(mm_hash, entry, sealed=False)

    async def _from_device(
        self, stub: "encoder_pb2_grpc.EmbeddingsAsyncStub", mm_hash: bytes, heap: DeviceHeap
    ) -> Tensor | None:
        request = store_pb2.PullEntryRequest(mm_hash=mm_hash)
        call = stub.PullFromDevice(request, timeout=chunks.TIMEOUT_SECONDS, metadata=self._metadata)
        try:
            async for staged in call:
                dtype = getattr(torch, staged.dtype)
                shape = tuple(staged.shape)
                if not (span := heap.reserve(math.prod(shape) * dtype.itemsize)):
                    break
                sources = range(staged.first_page, staged.first_page + len(span.pages))
                await heap.read(staged.memory, sources, span.pages)
                if not call.done():  # The encoder keeps its span only until then.
                    return await asyncio.to_thread(heap.take, span, dtype, shape)
        finally:
            call.cancel()
        return None

    async def close(self) -> None:
        await self._channels.close()


async def decode(mm_hash: bytes, entry: Bytes | bytes | None, sealed: bool = True) -> Tensor | None:
    """Returns None for an entry that is missing or bad."""
    if entry is None:
        return None
    try:
        if not sealed:
            return codec.decode(mm_hash, entry, sealed)
        return await asyncio.to_thread(codec.decode, mm_hash, entry)
    except codec.BadEntryError as error:
        log.warning("The store's entry %s is bad: %s.", mm_hash.hex(), error)
        return None
