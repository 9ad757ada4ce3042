"""The client of the built-in store service."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import grpc
from blake3 import blake3

from triptych.connectors.channels import (
    CHUNK_BYTES,
    ChannelConfig,
    ChannelPool,
    is_own_cancellation,
)
from triptych.connectors.ec.interface import EcError
from triptych.protos.internal import store_pb2, store_pb2_grpc

TIMEOUT_SECONDS = 60


class StoreConnector:
    def __init__(self, shards: Callable[[], Sequence[str]], channel_config: ChannelConfig) -> None:
        self._shards = shards
        self._channels, self._metadata = ChannelPool(channel_config), channel_config.metadata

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
            await (await self._stub(shard)).Push(
                chunks(), timeout=TIMEOUT_SECONDS, metadata=self._metadata
            )
        except grpc.aio.AioRpcError as error:
            raise EcError(f"the store at {shard} failed: {error.details()}") from None
        except asyncio.CancelledError:
            if is_own_cancellation():
                raise
            raise EcError(f"the store at {shard} has gone") from None

    async def pull(self, mm_hash: bytes) -> bytes | None:
        shard = self._shard(mm_hash)
        if shard is None:
            return None
        request = store_pb2.PullEntryRequest(mm_hash=mm_hash)
        call = (await self._stub(shard)).Pull(
            request, timeout=TIMEOUT_SECONDS, metadata=self._metadata
        )
        try:
            return b"".join([chunk.data async for chunk in call]) or None
        except grpc.aio.AioRpcError:
            return None

    async def close(self) -> None:
        await self._channels.close()
