"""Gets units encoded. Requests that need the same unit share one encoding."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from triptych.connectors.ec import EcConnector
from triptych.protos.internal import encoder_pb2
from triptych.services.gateway.dispatcher import Dispatcher, Rank
from triptych.services.gateway.errors import internal
from triptych.services.gateway.media import Media
from triptych.services.gateway.metrics import Metrics
from triptych.services.gateway.peer import FINAL_CODES, Peer, PeerError
from triptych.services.gateway.peers import Peers
from triptych.services.gateway.retries import Retries


@dataclass(frozen=True)
class Encoded:
    replica: str
    started: float
    ended: float
    entry: bytes  # Empty if the store has it.


@dataclass
class _Shared:
    task: asyncio.Task[Encoded | None]
    rank: Rank
    direct: bool
    waiters: int = 0


class Encodings:
    def __init__(self, peers: Peers, ec: EcConnector, metrics: Metrics) -> None:
        self._peers, self._ec, self._metrics = peers, ec, metrics
        self._shared: dict[bytes, _Shared] = {}
        self._quarantine = asyncio.Lock()
        self.dispatcher = Dispatcher(peers)

    def __len__(self) -> int:
        return len(self._shared)

    @contextlib.contextmanager
    def claim(
        self, hashes: Sequence[bytes], media: Mapping[bytes, Media], direct: bool, priority: int
    ) -> Iterator[list[asyncio.Task[Encoded | None]]]:
        """A task for each hash, whose result is None for a hit in the store. Do not cancel them:
        each is cancelled when the last claim on it ends.

        With `direct`, the store has failed these units, so their entries come back with the result.
        """

        def can_join(mm_hash: bytes) -> bool:
            shared = self._shared.get(mm_hash)
            return shared is not None and not shared.task.done() and shared.direct >= direct

        new = [mm_hash for mm_hash in hashes if not can_join(mm_hash)]
        self._metrics.reused_units.labels("shared").inc(len(hashes) - len(new))
        stored = asyncio.create_task(self._stored([] if direct else new))
        for mm_hash in new:
            rank = self.dispatcher.rank(priority)
            task = asyncio.create_task(self._ensure(mm_hash, media[mm_hash], stored, rank, direct))
            self._shared[mm_hash] = _Shared(task, rank, direct)
        claimed = {mm_hash: self._shared[mm_hash] for mm_hash in hashes}
        for shared in claimed.values():
            shared.waiters += 1
            shared.rank.priority = min(shared.rank.priority, priority)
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
        self,
        mm_hash: bytes,
        media: Media,
        stored: asyncio.Task[set[bytes]],
        rank: Rank,
        direct: bool,
    ) -> Encoded | None:
        if mm_hash in await asyncio.shield(stored):
            self._metrics.reused_units.labels("store").inc()
            return None
        retries, queued = Retries(self._peers, self._quarantine), time.monotonic()
        while True:
            try:
                async with retries.attempt(), self.dispatcher.encoder(rank) as peer:
                    encoded = await self._encode(peer, mm_hash, media, direct)
            except PeerError as error:
                if error.code in FINAL_CODES:
                    raise internal(str(error)) from None
                retries.failed(str(error), error.accepted)
            else:
                self._metrics.unit_wait_seconds.observe(encoded.started - queued)
                return encoded

    async def _encode(self, peer: Peer, mm_hash: bytes, media: Media, direct: bool) -> Encoded:
        unit = await media.unit(mm_hash)  # Only now, so that the queue holds no pixels.
        request = encoder_pb2.EncodeRequest(
            compatibility_id=self._peers.compatibility_id,
            mm_hash=mm_hash,
            data=unit.data,
            shape=unit.shape,
            direct=direct,
        )
        sent, call = time.monotonic(), peer.encoder.Encode(request, metadata=peer.metadata)
        with contextlib.closing(peer.track(call)) as tracked:
            reply = await tracked.outcome(call)
        self._metrics.encoded_units.inc()
        self._metrics.unit_seconds.observe(reply.encode_seconds)
        self._metrics.direct_units.inc(bool(reply.entry))
        return Encoded(peer.status.id, sent + reply.queue_seconds, time.monotonic(), reply.entry)
