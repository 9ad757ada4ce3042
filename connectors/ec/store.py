"""The client of the built-in store service."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import grpc
import numpy as np
from blake3 import blake3

from triptych.connectors import codec
from triptych.connectors.channels import ChannelConfig, ChannelPool, is_own_cancellation
from triptych.connectors.ec import chunks
from triptych.connectors.ec.chunks import TIMEOUT_SECONDS
from triptych.connectors.ec.interface import EcError
from triptych.connectors.transports.heap import HostHeap
from triptych.connectors.transports.interface import Bytes
from triptych.protos.internal import store_pb2, store_pb2_grpc


class StoreConnector:
    """Beside EcConnector's methods, it has two that move an entry from or to a heap."""

    def __init__(self, shards: Callable[[], Sequence[str]], channel_config: ChannelConfig) -> None:
        self._shards = shards
        self._channels = ChannelPool(channel_config)
        self._metadata = channel_config.metadata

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
        await self.push_from(None, mm_hash, np.frombuffer(entry, np.uint8))

    async def push_from(self, heap: HostHeap | None, mm_hash: bytes, entry: Bytes) -> None:
        shard = self._shard(mm_hash)
        if shard is None:
            raise EcError("no store is running")
        try:
            if not heap or not await self._push_by_transport(shard, heap, mm_hash, entry):
                await self._push(shard, chunks.data_chunks(mm_hash, entry))
        except grpc.aio.AioRpcError as error:
            raise EcError(f"the store at {shard} failed: {error.details()}") from None
        except asyncio.CancelledError:
            if is_own_cancellation():
                raise
            raise EcError(f"the store at {shard} has gone") from None

    async def _push(self, shard: str, parts: Iterator[store_pb2.EntryChunk]) -> None:
        stub = await self._stub(shard)
        await stub.Push(parts, timeout=TIMEOUT_SECONDS, metadata=self._metadata)

    async def _push_by_transport(
        self, shard: str, heap: HostHeap, mm_hash: bytes, entry: Bytes
    ) -> bool:
        """Has the store read the entry from the heap. False if it must be sent in chunks.

        A store that reads on after the call has failed may get other bytes. The checksum then
        makes its entry a miss.
        """
        if not (chunk := await chunks.pages_chunk(mm_hash, entry, heap)):
            return False
        try:
            await self._push(shard, iter([chunk]))
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.INVALID_ARGUMENT:
                raise
            return False
        return True

    async def pull(self, mm_hash: bytes) -> bytes | None:
        entry = await self.pull_into(None, mm_hash)
        return None if entry is None else await asyncio.to_thread(codec.to_bytes, entry)

    async def pull_into(self, heap: HostHeap | None, mm_hash: bytes) -> Bytes | None:
        if (shard := self._shard(mm_hash)) is None:
            return None
        return await chunks.pull((await self._stub(shard)).Pull, self._metadata, mm_hash, heap)

    async def close(self) -> None:
        await self._channels.close()
