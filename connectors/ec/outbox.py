"""An encoder's new embeddings. Their first readers take them from here, while the store fills."""

import asyncio
import logging
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from triptych.connectors import codec
from triptych.connectors.background import background_threads
from triptych.connectors.ec import chunks
from triptych.connectors.ec.device_heap import DeviceHeap
from triptych.connectors.ec.interface import EcConnector, EcError
from triptych.connectors.ec.store import StoreConnector
from triptych.connectors.transports.cuda_ipc import beside_steps
from triptych.connectors.transports.heap import HostHeap
from triptych.connectors.transports.interface import Bytes
from triptych.protos.internal import encoder_pb2, encoder_pb2_grpc, store_pb2

log = logging.getLogger(__name__)

# Embeddings that nobody has read stay up to this size, in case the store has failed them.
UNREAD_BYTES = 256 << 20
PUSH_THREADS = 4


@dataclass
class _Push:
    """An embedding on its way to the store."""

    embedding: Tensor
    entry: asyncio.Task[Bytes]


class EmbeddingOutbox(encoder_pb2_grpc.EmbeddingsServicer):
    """Keeps an embedding until it has been both stored and read, or is among the oldest unread."""

    def __init__(self, ec: EcConnector, heap: HostHeap, device_heap: DeviceHeap | None) -> None:
        self._ec = ec
        self._heap = heap
        self._device_heap = device_heap
        self._pushes: dict[bytes, _Push] = {}
        self._unread: OrderedDict[bytes, Tensor] = OrderedDict()
        self._unread_bytes = 0
        self._store_works = True
        self._threads = background_threads(PUSH_THREADS, "push")

    def add(self, mm_hash: bytes, embedding: Tensor) -> asyncio.Task[None]:
        """Offers an embedding to readers at once, and returns the task that stores it."""
        self.take(mm_hash)
        while self._unread and self._unread_bytes + embedding.nbytes > UNREAD_BYTES:
            self.take(next(iter(self._unread)))
        self._unread[mm_hash] = embedding
        self._unread_bytes += embedding.nbytes
        push = _Push(embedding, asyncio.create_task(self._write_entry(mm_hash, embedding)))
        self._pushes[mm_hash] = push
        return asyncio.create_task(self._store(mm_hash, push))

    def take(self, mm_hash: bytes) -> Tensor | None:
        """Returns the tower's own tensor, and counts it as read."""
        if (embedding := self._unread.pop(mm_hash, None)) is not None:
            self._unread_bytes -= embedding.nbytes
        elif push := self._pushes.get(mm_hash):
            embedding = push.embedding
        return embedding

    async def _write_entry(self, mm_hash: bytes, embedding: Tensor) -> Bytes:
        def write() -> Bytes:
            with beside_steps(embedding):
                return codec.write(mm_hash, embedding, self._heap.allocate)

        return await asyncio.to_thread(write)

    async def _store(self, mm_hash: bytes, push: _Push) -> None:
        try:
            in_background = partial(asyncio.get_running_loop().run_in_executor, self._threads)
            entry = await in_background(codec.seal, mm_hash, await push.entry)
            if isinstance(self._ec, StoreConnector):
                await self._ec.push_from(self._heap, mm_hash, entry)
            else:
                await self._ec.push(mm_hash, await in_background(codec.to_bytes, entry))
        except EcError as error:
            if self._store_works:
                log.warning("Embeddings are not cached until the store works: %s", error)
            self._store_works = False
        else:
            self._store_works = True
        finally:
            if self._pushes.get(mm_hash) is push:
                del self._pushes[mm_hash]

    async def Pull(  # type: ignore[override]
        self, request: store_pb2.PullEntryRequest, context: Any
    ) -> None:
        mm_hash = request.mm_hash
        if (embedding := self.take(mm_hash)) is None:
            return
        push = self._pushes.get(mm_hash)
        entry = await (
            asyncio.shield(push.entry) if push else self._write_entry(mm_hash, embedding)
        )
        if request.by_transport and (pages := await chunks.pages_chunk(mm_hash, entry, self._heap)):
            await context.write(pages)
            await asyncio.Event().wait()  # The caller cancels the call once it has read them.
        for chunk in chunks.data_chunks(mm_hash, entry):
            await context.write(chunk)

    async def PullFromDevice(  # type: ignore[override]
        self, request: store_pb2.PullEntryRequest, context: Any
    ) -> None:
        mm_hash = request.mm_hash
        heap = self._device_heap
        push = self._pushes.get(mm_hash)
        embedding = push.embedding if push else self._unread.get(mm_hash)
        if not heap or embedding is None or not (span := heap.reserve(embedding.nbytes)):
            return
        await asyncio.to_thread(heap.put, span, embedding)
        self.take(mm_hash)
        staged = encoder_pb2.DeviceEmbedding(
            dtype=str(embedding.dtype).removeprefix("torch."),
            shape=embedding.shape,
            memory=await heap.offer(),
            first_page=span.pages.start,
        )
        await context.write(staged)
        await asyncio.Event().wait()  # The caller cancels the call once it has read the span.
