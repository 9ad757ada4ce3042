"""An entry on the wire: the pages where a transport can read it, or else its bytes in chunks."""

import asyncio
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np

from triptych.connectors import codec
from triptych.connectors.channels import CHUNK_BYTES, is_own_cancellation
from triptych.connectors.transports.heap import HostHeap
from triptych.connectors.transports.interface import Bytes, TransportError
from triptych.protos.internal.store_pb2 import EntryChunk, PullEntryRequest

TIMEOUT_SECONDS = 60
# A smaller entry is quicker inside its gRPC call than with a transport's read beside that call.
MIN_TRANSPORT_BYTES = 256 << 10


def data_chunks(mm_hash: bytes, entry: Bytes) -> Iterator[EntryChunk]:
    for start in range(0, len(entry), CHUNK_BYTES):
        data = entry[start : start + CHUNK_BYTES].tobytes()
        yield EntryChunk(mm_hash=mm_hash, total_bytes=len(entry), data=data)


async def pages_chunk(mm_hash: bytes, entry: Bytes, heap: HostHeap) -> EntryChunk | None:
    """Returns None for an entry that is small, or lies outside the heap."""
    if len(entry) < MIN_TRANSPORT_BYTES or not (pages := heap.pages_of(entry)):
        return None
    offer = await heap.offer()
    return EntryChunk(mm_hash=mm_hash, total_bytes=len(entry), memory=offer, pages=pages)


async def pull(method: Any, metadata: Any, mm_hash: bytes, heap: HostHeap | None) -> Bytes | None:
    """Calls a store's or an encoder's Pull. Returns None for a miss or a failure."""
    for by_transport in (True, False) if heap else (False,):
        request = PullEntryRequest(mm_hash=mm_hash, by_transport=by_transport)
        call = method(request, timeout=TIMEOUT_SECONDS, metadata=metadata)
        try:
            return await _receive(call, heap)
        except TransportError:
            continue
        except grpc.aio.AioRpcError:
            break
        except asyncio.CancelledError:
            if is_own_cancellation():
                raise
            break
        finally:
            call.cancel()
    return None


async def _receive(call: Any, heap: HostHeap | None) -> Bytes | None:
    entry = None
    filled = 0
    async for chunk in call:
        if entry is None:
            entry = (heap.allocate if heap else codec.new_bytes)(chunk.total_bytes)
        if chunk.pages:
            if not heap or not (pages := heap.pages_of(entry)):
                raise TransportError("the heap is full")
            await heap.read(chunk.memory, chunk.pages, pages)
            return None if call.done() else entry  # The sender keeps its pages only until then.
        data = np.frombuffer(chunk.data, np.uint8)
        entry[filled : filled + len(data)] = data
        filled += len(data)
        if filled == len(entry):
            return entry
    return None
