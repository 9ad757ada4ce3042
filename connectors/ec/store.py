"""The client of the built-in store service."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
from blake3 import blake3

from triptych.connectors.channels import (
    CHUNK_BYTES,
    ChannelConfig,
    ChannelPool,
    is_own_cancellation,
)
from triptych.connectors.ec.interface import EcError
from triptych.connectors.transports.arena import PAGE_BYTES, Arena
from triptych.connectors.transports.interface import TransportError, page_runs
from triptych.connectors.transports.selection import Transports
from triptych.protos.internal import store_pb2, store_pb2_grpc
from triptych.protos.internal.transport_pb2 import MemoryOffer

TIMEOUT_SECONDS = 60
# A smaller entry is quicker inside its gRPC call than with a transport's read beside that call.
MIN_TRANSPORT_BYTES = 256 << 10
STAGING_BYTES = 256 << 20  # For the entries in transit. One that finds no space goes by gRPC.


class StoreConnector:
    """With `transports`, large entries move by those, through a staging arena on this side."""

    def __init__(
        self,
        shards: Callable[[], Sequence[str]],
        channel_config: ChannelConfig,
        transports: Transports | None = None,
    ) -> None:
        self._shards, self._transports = shards, transports
        self._channels, self._metadata = ChannelPool(channel_config), channel_config.metadata
        self._staging = Arena(STAGING_BYTES if transports else PAGE_BYTES)
        self._offer: asyncio.Future[MemoryOffer] | None = None

    def _shard(self, mm_hash: bytes) -> str | None:
        """An entry's store, by rendezvous hashing: one that comes or goes moves only its share."""
        return max(
            self._shards(), key=lambda at: blake3(at.encode() + mm_hash).digest(), default=None
        )

    async def _stub(self, shard: str) -> "store_pb2_grpc.StoreAsyncStub":
        return store_pb2_grpc.StoreStub(await self._channels.get(shard))

    async def has(self, mm_hashes: Sequence[bytes]) -> list[bool]:
        by_shard = defaultdict(list)
        for mm_hash in mm_hashes:
            by_shard[self._shard(mm_hash)].append(mm_hash)
        present: dict[bytes, bool] = {}

        async def ask(shard: str, hashes: list[bytes]) -> None:
            request = store_pb2.HasRequest(mm_hashes=hashes)
            try:
                reply = await (await self._stub(shard)).Has(
                    request, timeout=TIMEOUT_SECONDS, metadata=self._metadata
                )
            except grpc.aio.AioRpcError:
                return
            present.update(zip(hashes, reply.present, strict=True))

        await asyncio.gather(*(ask(shard, hashes) for shard, hashes in by_shard.items() if shard))
        return [present.get(mm_hash, False) for mm_hash in mm_hashes]

    async def push(self, mm_hash: bytes, entry: bytes) -> None:
        shard = self._shard(mm_hash)
        if shard is None:
            raise EcError("no store is running")

        def chunks() -> Iterator[store_pb2.EntryChunk]:
            first = entry[:CHUNK_BYTES]
            yield store_pb2.EntryChunk(mm_hash=mm_hash, total_bytes=len(entry), data=first)
            for start in range(CHUNK_BYTES, len(entry), CHUNK_BYTES):
                yield store_pb2.EntryChunk(data=entry[start : start + CHUNK_BYTES])

        try:
            if not await self._push_by_transport(shard, mm_hash, entry):
                await self._push(shard, chunks())
        except grpc.aio.AioRpcError as error:
            raise EcError(f"the store at {shard} failed: {error.details()}") from None
        except asyncio.CancelledError:
            if is_own_cancellation():
                raise
            raise EcError(f"the store at {shard} has gone") from None

    async def _push(self, shard: str, chunks: Iterator[store_pb2.EntryChunk]) -> None:
        stub = await self._stub(shard)
        await stub.Push(chunks, timeout=TIMEOUT_SECONDS, metadata=self._metadata)

    async def _push_by_transport(self, shard: str, mm_hash: bytes, entry: bytes) -> bool:
        """Has the store read the entry from here. False if it must be sent in chunks."""
        loop, staging = asyncio.get_running_loop(), self._staging
        if not self._transports or len(entry) < MIN_TRANSPORT_BYTES:
            return False
        self._offer = self._offer or loop.run_in_executor(None, self._transports.export, staging)
        chunk = store_pb2.EntryChunk(mm_hash=mm_hash, total_bytes=len(entry))
        chunk.memory.CopyFrom(await asyncio.shield(self._offer))
        if not (pages := staging.allocate(len(entry))):
            return False
        # Unless the store has answered, it may be reading the pages until the call's deadline.
        held_seconds = TIMEOUT_SECONDS
        try:
            await asyncio.to_thread(staging.put, pages, entry)
            chunk.pages.extend(pages)
            await self._push(shard, iter([chunk]))
            held_seconds = 0
        except grpc.aio.AioRpcError as error:
            # The store could not read it, or is of a release that has no transports.
            if error.code() is not grpc.StatusCode.INVALID_ARGUMENT:
                raise
            held_seconds = 0
            return False
        finally:
            loop.call_later(held_seconds, staging.free, pages)
        return True

    async def pull(self, mm_hash: bytes) -> bytes | None:
        if (shard := self._shard(mm_hash)) is None:
            return None
        stub = await self._stub(shard)
        for most in (self._staging.free_bytes if self._transports else 0, 0):
            request = store_pb2.PullEntryRequest(mm_hash=mm_hash, max_transport_bytes=most)
            call = stub.Pull(request, timeout=TIMEOUT_SECONDS, metadata=self._metadata)
            try:
                return await self._receive(call)
            except grpc.aio.AioRpcError:
                break
            except TransportError:
                continue
            finally:
                call.cancel()
        return None

    async def _receive(self, call: Any) -> bytes | None:
        parts = []
        async for chunk in call:
            if chunk.pages:
                entry = await self._read_by_transport(chunk)
                # The store keeps the pages only while the call lasts.
                return None if call.done() else entry
            parts.append(chunk.data)
        return b"".join(parts) or None

    async def _read_by_transport(self, chunk: store_pb2.EntryChunk) -> bytes:
        if not self._transports or not (pages := self._staging.allocate(chunk.total_bytes)):
            raise TransportError("the staging arena is full")
        try:
            regions = page_runs(zip(chunk.pages, pages, strict=True), PAGE_BYTES)
            await self._transports.read(chunk.memory, self._staging, regions, "embedding")
            return await asyncio.to_thread(self._staging.get, pages, chunk.total_bytes)
        finally:
            self._staging.free(pages)

    async def close(self) -> None:
        await self._channels.close()
