"""The adapters that a replica holds, ready to compute with. Gateways send them on demand."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import grpc
from blake3 import blake3

from triptych.protos.internal import replica_pb2, replica_pb2_grpc
from triptych.runners.interface.errors import SetupError
from triptych.services.runtime.machine import available_memory
from triptych.services.runtime.server import GrpcContext

# Converting an adapter takes up to this many times its packed size, beside the result.
LOADING_COPIES = 5
# A new adapter keeps its room for this long, so that the work which asked for it can arrive.
GRACE_SECONDS = 1


class LoraLoader(Protocol):
    """A runner, as far as adapters go. Both methods are safe to call from any thread."""

    def lora_bytes(self, part: bytes) -> int: ...

    def load_lora(self, part: bytes) -> object: ...


@dataclass
class _Entry:
    adapter: object
    size: int
    users: int = 0
    is_evicted: bool = False  # It takes no new work, and is dropped when its last user ends.


class AdapterCache(replica_pb2_grpc.AdaptersServicer):
    """An LRU cache, bounded in entries and in bytes. Those that are in use count as bytes too."""

    def __init__(self, capacity: int) -> None:
        self.loaders: dict[str, LoraLoader] = {}  # By part: "encoder" or "lm".
        self.max_bytes = 0  # Set once the runners have taken their memory.
        self._capacity = capacity
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # By digest, least recent first.
        self._loading = asyncio.Lock()
        self._released = asyncio.Event()

    @property
    def used_bytes(self) -> int:
        return sum(entry.size for entry in self._entries.values())

    def lacks(self, digest: bytes) -> bool:
        """Whether work that names this digest must be refused. b"" names no adapter."""
        entry = self._entries.get(digest)
        return bool(digest) and (entry is None or entry.is_evicted)

    @contextlib.contextmanager
    def using(self, digest: bytes) -> Iterator[object]:
        """Yields an adapter that the cache does not lack, or None for b"", and keeps its room."""
        if not digest:
            yield None
            return
        self._entries.move_to_end(digest)
        entry = self._entries[digest]
        entry.users += 1
        try:
            yield entry.adapter
        finally:
            entry.users -= 1
            self._drop_evicted()

    async def Put(
        self, request: replica_pb2.PutAdapterRequest, context: GrpcContext
    ) -> replica_pb2.PutAdapterReply:
        try:
            # Shielded, since a thread that has begun to load goes on taking memory regardless.
            await asyncio.shield(self._add(self.loaders[request.part], request.data))
        except SetupError as error:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
        return replica_pb2.PutAdapterReply()

    async def _add(self, loader: LoraLoader, data: bytes) -> None:
        async with self._loading:
            digest = await asyncio.to_thread(lambda: blake3(data).digest())
            if digest not in self._entries:
                try:
                    self._entries[digest] = await self._load(loader, data)
                except (MemoryError, RuntimeError) as error:  # torch's failed allocations.
                    raise SetupError(f"a replica could not load the adapter: {error!r}") from None
            self._entries[digest].is_evicted = False
            grace = contextlib.ExitStack()
            grace.enter_context(self.using(digest))
            asyncio.get_running_loop().call_later(GRACE_SECONDS, grace.close)

    async def _load(self, loader: LoraLoader, data: bytes) -> _Entry:
        size = await asyncio.to_thread(loader.lora_bytes, data)
        if size > self.max_bytes:
            raise SetupError(
                f"the adapter takes {size / 2**20:.3g} MiB on a replica, which has "
                f"{self.max_bytes / 2**20:.3g} MiB for adapters (adapter_cache_mb)"
            )
        self._evict_for(size)
        while self.used_bytes + size > self.max_bytes:
            self._released.clear()
            await self._released.wait()
        needed = size + LOADING_COPIES * len(data)
        free = available_memory()
        if needed > free:
            raise SetupError(
                f"loading the adapter takes {needed >> 20} MiB, and a replica has {free >> 20} free"
            )
        return _Entry(await asyncio.to_thread(loader.load_lora, data), size)

    def _evict_for(self, size: int) -> None:
        """Evicts idle adapters first. One in use is evicted too if need be, or steady traffic on
        it would keep the new one out for ever."""
        kept = [entry for entry in self._entries.values() if not entry.is_evicted]
        kept.sort(key=lambda entry: entry.users > 0)
        while len(kept) >= self._capacity or sum(e.size for e in kept) + size > self.max_bytes:
            kept.pop(0).is_evicted = True
        self._drop_evicted()

    def _drop_evicted(self) -> None:
        for digest in [d for d, e in self._entries.items() if e.is_evicted and not e.users]:
            del self._entries[digest]
            self._released.set()
