"""The store service: EC entries in bounded memory, of which the least recently used go first."""

from collections import OrderedDict
from collections.abc import AsyncIterator

import grpc

from triptych.connectors.channels import CHUNK_BYTES
from triptych.protos.internal import store_pb2, store_pb2_grpc
from triptych.services.runtime.load import Load
from triptych.services.runtime.server import GrpcContext, service_names
from triptych.services.runtime.service import Service


class StoreService(store_pb2_grpc.StoreServicer, Service):
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes, self._evictions = max_bytes, 0, 0
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()

    async def start(self, server: grpc.aio.Server) -> list[str]:
        store_pb2_grpc.add_StoreServicer_to_server(self, server)
        return service_names(store_pb2)

    def load(self) -> Load:
        return Load(entries=len(self._entries), bytes=self._bytes, evictions=self._evictions)

    def busy(self) -> bool:
        return False

    async def close(self) -> None:
        self._entries.clear()

    def _use(self, mm_hash: bytes) -> bytes:
        if mm_hash in self._entries:
            self._entries.move_to_end(mm_hash)
        return self._entries.get(mm_hash, b"")

    async def Has(self, request: store_pb2.HasRequest, context: GrpcContext) -> store_pb2.HasReply:
        return store_pb2.HasReply(present=[bool(self._use(h)) for h in request.mm_hashes])

    async def Push(
        self, chunks: AsyncIterator[store_pb2.EntryChunk], context: GrpcContext
    ) -> store_pb2.PushReply:
        first = await anext(chunks, store_pb2.EntryChunk())
        fits = first.total_bytes <= self._max_bytes
        entry = bytearray(first.data)
        # Read to the end even so: gRPC hides the status from a client whose write has failed.
        async for chunk in chunks:
            if fits and len(entry) <= first.total_bytes:
                entry += chunk.data
        if not fits:
            details = f"an entry of {first.total_bytes} bytes exceeds its {self._max_bytes}"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
        if not entry or len(entry) != first.total_bytes:
            details = f"got {len(entry)} bytes of an entry of {first.total_bytes}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, details)
        self._bytes += len(entry) - len(self._entries.pop(first.mm_hash, b""))
        self._entries[first.mm_hash] = bytes(entry)
        while self._bytes > self._max_bytes:
            self._bytes -= len(self._entries.popitem(last=False)[1])
            self._evictions += 1
        return store_pb2.PushReply()

    async def Pull(
        self, request: store_pb2.PullEntryRequest, context: GrpcContext
    ) -> AsyncIterator[store_pb2.EntryChunk]:
        entry = self._use(request.mm_hash)
        for start in range(0, len(entry), CHUNK_BYTES):
            yield store_pb2.EntryChunk(data=entry[start : start + CHUNK_BYTES])
