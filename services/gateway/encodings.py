"""Gets units into the store. Requests that need the same unit share one encoding."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import grpc

from triptych.connectors.ec import EcConnector
from triptych.protos.internal import encoder_pb2
from triptych.services.gateway.dispatcher import Dispatcher
from triptych.services.gateway.errors import unavailable
from triptych.services.gateway.media import Media
from triptych.services.gateway.metrics import Metrics
from triptych.services.gateway.peers import Peers

# Bounded, so that one poisonous unit cannot fell a whole pool.
MAX_ATTEMPTS = 3
RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Encoded:
    replica: str
    started: float
    ended: float


@dataclass
class _Shared:
    task: asyncio.Task[Encoded | None]
    waiters: int = 0


class Encodings:
    def __init__(self, peers: Peers, ec: EcConnector, metrics: Metrics) -> None:
        self._peers, self._ec, self._metrics = peers, ec, metrics
        self._shared: dict[bytes, _Shared] = {}
        self.dispatcher = Dispatcher(peers)

    def __len__(self) -> int:
        return len(self._shared)

    @contextlib.contextmanager
    def claim(
        self, hashes: Sequence[bytes], media: Mapping[bytes, Media], again: bool
    ) -> Iterator[list[asyncio.Task[Encoded | None]]]:
        """A task for each hash, to await under a shield. Its result is None for a hit in the store.

        A task is cancelled when the last claim on it ends.
        """
        new = [h for h in hashes if h not in self._shared or self._shared[h].task.done()]
        self._metrics.reused_units.labels("shared").inc(len(hashes) - len(new))
        stored = asyncio.create_task(self._stored([] if again else new))
        for mm_hash in new:
            task = asyncio.create_task(self._ensure(mm_hash, media[mm_hash], stored))
            self._shared[mm_hash] = _Shared(task)
        claimed = {mm_hash: self._shared[mm_hash] for mm_hash in hashes}
        for shared in claimed.values():
            shared.waiters += 1
        try:
            yield [claimed[mm_hash].task for mm_hash in hashes]
        finally:
            for mm_hash, shared in claimed.items():
                shared.waiters -= 1
                if shared.waiters:
                    continue
                if not shared.task.cancel() and not shared.task.cancelled():
                    shared.task.exception()  # Nobody is left to hear of a failure.
                if self._shared.get(mm_hash) is shared:
                    del self._shared[mm_hash]

    async def _stored(self, hashes: list[bytes]) -> set[bytes]:
        present = await self._ec.has(hashes) if hashes else []
        return {mm_hash for mm_hash, has in zip(hashes, present, strict=True) if has}

    async def _ensure(
        self, mm_hash: bytes, media: Media, stored: asyncio.Task[set[bytes]]
    ) -> Encoded | None:
        if mm_hash in await asyncio.shield(stored):
            self._metrics.reused_units.labels("store").inc()
            return None
        unit = await media.unit(mm_hash)
        for attempt in range(MAX_ATTEMPTS):
            await asyncio.sleep(RETRY_SECONDS * attempt)
            queued = time.monotonic()
            async with self.dispatcher.encoder() as peer:
                request = encoder_pb2.EncodeRequest(
                    compatibility_id=self._peers.compatibility_id,
                    mm_hash=mm_hash,
                    data=unit.data,
                    shape=unit.shape,
                )
                sent = time.monotonic()
                try:
                    reply = await peer.encoder.Encode(request)
                except grpc.aio.AioRpcError as error:
                    peer.note_failure(error)
                    cause = f"{peer.status.id}: {error.details()}"
                    continue
            started = sent + reply.queue_seconds
            self._metrics.encoded_units.inc()
            self._metrics.unit_seconds.observe(reply.encode_seconds)
            self._metrics.unit_wait_seconds.observe(started - queued)
            return Encoded(peer.status.id, started, time.monotonic())
        raise unavailable(f"encoding failed {MAX_ATTEMPTS} times, last on {cause}")
