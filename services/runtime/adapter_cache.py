"""The adapters that a replica holds, ready to compute with. Gateways send them on demand."""

import asyncio
from collections.abc import Callable

import grpc
from blake3 import blake3
from jinja2.utils import LRUCache

from triptych.protos.internal import replica_pb2, replica_pb2_grpc
from triptych.runners.interface.errors import SetupError
from triptych.services.runtime.server import GrpcContext


class AdapterCache(replica_pb2_grpc.AdaptersServicer):
    """An LRU cache. Running work keeps its own reference to an adapter, and outlives eviction."""

    def __init__(self, capacity: int) -> None:
        self.loaders: dict[str, Callable[[bytes], object]] = {}  # By part: "encoder" or "lm".
        self._held = LRUCache(capacity)  # By digest.

    def get(self, digest: bytes) -> object:
        """The adapter with this digest, or None if it is not here."""
        return self._held.get(digest) if digest else None

    async def Put(
        self, request: replica_pb2.PutAdapterRequest, context: GrpcContext
    ) -> replica_pb2.PutAdapterReply:
        def load() -> tuple[bytes, object]:
            return blake3(data := request.data).digest(), self.loaders[request.part](data)

        try:
            digest, adapter = await asyncio.to_thread(load)
        except SetupError as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        self._held[digest] = adapter
        return replica_pb2.PutAdapterReply()
