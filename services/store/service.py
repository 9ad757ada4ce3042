"""The store service: puts a table of EC entries behind gRPC and the transports."""

import asyncio
from collections.abc import AsyncIterator

import grpc

from triptych.connectors.channels import CHUNK_BYTES
from triptych.connectors.ec.chunks import MIN_TRANSPORT_BYTES
from triptych.connectors.transports.arena import PAGE_BYTES
from triptych.connectors.transports.interface import TransportError, page_runs
from triptych.connectors.transports.selection import Transports
from triptych.protos.internal import store_pb2, store_pb2_grpc
from triptych.protos.v1.admin_pb2 import StoreLoad
from triptych.services.runtime.machine import available_memory
from triptych.services.runtime.server import GrpcContext, service_names
from triptych.services.runtime.service import Service
from triptych.services.store.entries import EntryTable

# A store may share a large host with other replicas, but has a small container to itself.
MEMORY_FRACTION = 0.25
SMALL_MEMORY_FRACTION = 0.6
SMALL_BYTES = 1 << 30


def store_bytes(store_mb: int | None) -> int:
    if store_mb:
        return store_mb << 20
    memory = available_memory()
    return int(max(memory * MEMORY_FRACTION, min(memory * SMALL_MEMORY_FRACTION, SMALL_BYTES)))


class StoreService(store_pb2_grpc.StoreServicer, Service):
    def __init__(self, max_bytes: int, transports: Transports) -> None:
        self.entries = EntryTable(max_bytes)
        self._transports = transports
        self._arena = self.entries.arena
        self._offer = transports.export(self._arena)

    async def start(self, server: grpc.aio.Server) -> list[str]:
        store_pb2_grpc.add_StoreServicer_to_server(self, server)
        return service_names(store_pb2)

    def load(self) -> StoreLoad:
        entries = self.entries
        return StoreLoad(entries=len(entries), bytes=entries.bytes, evictions=entries.evictions)

    def busy(self) -> bool:
        return False

    async def close(self) -> None:
        """The entries end with the process."""

    async def Has(self, request: store_pb2.HasRequest, context: GrpcContext) -> store_pb2.HasReply:
        return store_pb2.HasReply(present=[bool(self.entries.use(h)) for h in request.mm_hashes])

    async def Push(
        self, chunks: AsyncIterator[store_pb2.EntryChunk], context: GrpcContext
    ) -> store_pb2.PushReply:
        first = await anext(chunks, store_pb2.EntryChunk())
        size = first.total_bytes
        data = bytearray(first.data)
        # Read to the end in any case: gRPC hides the status from a client whose write has failed.
        async for chunk in chunks:
            if len(data) <= size <= self._arena.size:
                data += chunk.data
        if size > self._arena.size:
            details = f"an entry of {size} bytes exceeds its {self._arena.size}"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
        if not size or (len(data) != size and not first.pages):
            details = f"got {len(data)} bytes of an entry of {size}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, details)
        try:
            with self.entries.writing(first.mm_hash, size) as pages:
                if first.pages:
                    regions = page_runs(zip(first.pages, pages, strict=True), PAGE_BYTES)
                    await self._transports.read(first.memory, self._arena, regions, "embedding")
                else:
                    self._arena.put(pages, data)
        except MemoryError:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "entries in transit fill it")
        except TransportError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return store_pb2.PushReply()

    async def Pull(  # type: ignore[override]
        self, request: store_pb2.PullEntryRequest, context: GrpcContext
    ) -> None:
        entry = self.entries.use(request.mm_hash)
        if not entry:
            return
        with self.entries.reading(entry):
            if request.by_transport and entry.size >= MIN_TRANSPORT_BYTES:
                chunk = store_pb2.EntryChunk(
                    memory=self._offer, pages=entry.pages, total_bytes=entry.size
                )
                await context.write(chunk)
                await asyncio.Event().wait()  # The caller cancels the call once it has read them.
            for start in range(0, entry.size, CHUNK_BYTES):
                pages = entry.pages[start // PAGE_BYTES : (start + CHUNK_BYTES) // PAGE_BYTES]
                data = self._arena.get(pages, entry.size - start)
                await context.write(store_pb2.EntryChunk(total_bytes=entry.size, data=data))
