"""Gets units encoded. Requests that need the same unit share one encoding."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from triptych.connectors.ec import EcConnector
from triptych.protos.internal import encoder_pb2
from triptych.runners.interface.media import UnitData
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.pipeline.adapters import LoraAdapter
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.retries import RetryPolicy
from triptych.services.gateway.request.errors import media_gone
from triptych.services.gateway.routing.dispatcher import EncoderDispatcher, QueuePosition
from triptych.services.gateway.routing.peer import Peer, PeerError
from triptych.services.gateway.routing.registry import PeerRegistry

MakeUnit = Callable[[], Awaitable[UnitData]]
# A file's hashes, and a way to make each of its units; or no ways, if only a handle was sent.
FileUnits = tuple[Sequence[bytes], Sequence[MakeUnit]]


@dataclass(frozen=True)
class Encoded:
    replica: str
    started: float
    ended: float
    entry: bytes  # Empty if the store has it.


@dataclass(frozen=True)
class _EncodeRequest:
    mm_hash: bytes
    make: MakeUnit
    adapter: LoraAdapter
    direct: bool


@dataclass
class _SharedEncode:
    task: asyncio.Task[Encoded | None]
    rank: QueuePosition
    direct: bool
    waiters: int = 0


class EncodeCoordinator:
    def __init__(
        self, peers: PeerRegistry, ec: EcConnector, metrics: Metrics, stores: bool
    ) -> None:
        """If it `stores`, an entry that comes back with its result is a sign of trouble."""
        self._stores = stores
        self._peers, self.ec, self._metrics = peers, ec, metrics
        self._shared: dict[bytes, _SharedEncode] = {}
        self._quarantine = asyncio.Lock()
        self.dispatcher = EncoderDispatcher(peers)

    def __len__(self) -> int:
        return len(self._shared)

    @contextlib.contextmanager
    def claim(
        self, units: Mapping[bytes, MakeUnit], direct: bool, ctx: RequestContext
    ) -> Iterator[list[asyncio.Task[Encoded | None]]]:
        """A task for each hash, whose result is None for a hit in the store. Do not cancel them:
        each is cancelled when the last claim on it ends.

        With `direct`, the store has failed these units, so their entries come back with the result.
        """

        hashes, priority = list(units), ctx.priority

        def can_join(mm_hash: bytes) -> bool:
            shared = self._shared.get(mm_hash)
            return shared is not None and not shared.task.done() and shared.direct >= direct

        new = [mm_hash for mm_hash in hashes if not can_join(mm_hash)]
        self._metrics.reused_units.labels("shared").inc(len(hashes) - len(new))
        stored = asyncio.create_task(self._stored([] if direct else new))
        for mm_hash in new:
            rank = self.dispatcher.rank(priority)
            order = _EncodeRequest(mm_hash, units[mm_hash], ctx.adapter, direct)
            task = asyncio.create_task(self._ensure(order, stored, rank))
            self._shared[mm_hash] = _SharedEncode(task, rank, direct)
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
        present = await self.ec.has(hashes) if hashes else []
        return {mm_hash for mm_hash, has in zip(hashes, present, strict=True) if has}

    async def _ensure(
        self, order: _EncodeRequest, stored: asyncio.Task[set[bytes]], rank: QueuePosition
    ) -> Encoded | None:
        if order.mm_hash in await asyncio.shield(stored):
            self._metrics.reused_units.labels("store").inc()
            return None
        retries, queued = RetryPolicy(self._peers, self._quarantine), time.monotonic()
        while True:
            try:
                async with (
                    retries.attempt(),
                    self.dispatcher.encoder(rank) as peer,
                    order.adapter.send_if_missing("encoder"),
                ):
                    encoded = await self._encode(peer, order)
                    self._metrics.unit_wait_seconds.observe(encoded.started - queued)
                    return encoded
            except PeerError as error:
                error.raise_if_final()
                retries.failed(str(error), error.accepted)

    async def _encode(self, peer: Peer, order: _EncodeRequest) -> Encoded:
        unit = await order.make()  # Only now, so that the queue holds no pixels.
        request = encoder_pb2.EncodeRequest(
            compatibility_id=self._peers.compatibility_id,
            mm_hash=order.mm_hash,
            data=unit.data,
            shape=unit.shape,
            direct=order.direct,
            adapter=order.adapter.digest_of("encoder"),
        )
        sent, call = time.monotonic(), peer.encoder.Encode(request, metadata=peer.metadata)
        with contextlib.closing(peer.track(call)) as tracked:
            reply = await tracked.outcome(call)
        self._metrics.encoded_units.inc()
        self._metrics.unit_seconds.observe(reply.encode_seconds)
        self._metrics.direct_units.inc(self._stores and bool(reply.entry))
        return Encoded(peer.status.id, sent + reply.queue_seconds, time.monotonic(), reply.entry)


class EmbeddingProvider:
    """One request's units."""

    def __init__(
        self, coordinator: EncodeCoordinator, files: Sequence[FileUnits], ctx: RequestContext
    ) -> None:
        self._coordinator, self._files, self._ctx = coordinator, files, ctx
        self._units = {h: make for file in files for h, make in zip(*file, strict=False)}

    async def ensure(
        self, hashes: Sequence[bytes], direct: bool, announce: Callable[[bytes, bytes], None]
    ) -> None:
        """Announces each hash as it is ready, with its entry unless the store has that."""
        if handled := [mm_hash for mm_hash in hashes if mm_hash not in self._units]:
            await self._check_handles(handled, direct)
            for mm_hash in handled:
                announce(mm_hash, b"")
        units = {mm_hash: self._units[mm_hash] for mm_hash in hashes if mm_hash in self._units}
        timeline = self._ctx.timeline
        with self._coordinator.claim(units, direct, self._ctx) as tasks:
            pending, done = (
                dict(zip(tasks, units, strict=True)),
                asyncio.Queue[asyncio.Task[Encoded | None]](),
            )
            for task in tasks:
                task.add_done_callback(done.put_nowait)
            while pending:
                if encoded := (task := await done.get()).result():
                    self._ctx.result.usage.encoded_units += 1
                    timeline.add("encode", encoded.replica, encoded.started, 1, encoded.ended)
                announce(pending.pop(task), encoded.entry if encoded else b"")

    async def _check_handles(self, needed: list[bytes], failed: bool) -> None:
        """If one is lacking, names all that are, so that the client need try only once more."""
        known = list({h for hashes, _ in self._files for h in hashes} - self._units.keys())
        present = await self._coordinator.ec.has(known)
        gone = {mm_hash for mm_hash, has in zip(known, present, strict=True) if not has}
        if failed or not gone.isdisjoint(needed):
            gone.update(needed if failed else ())
            raise media_gone(
                [i for i, (own, _) in enumerate(self._files) if not gone.isdisjoint(own)]
            )
