"""Gets units encoded. Requests that need the same unit share one encoding."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from triptych.connectors.ec import EcConnector
from triptych.protos.internal import encoder_pb2
from triptych.runners.interface.media import UnitData
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.pipeline.adapters import LoraAdapter
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.retries import RetryPolicy
from triptych.services.gateway.request.errors import media_not_found
from triptych.services.gateway.routing.dispatcher import EncoderDispatcher, QueuePosition
from triptych.services.gateway.routing.peer import Peer, PeerError
from triptych.services.gateway.routing.registry import PeerRegistry
from triptych.services.runtime.identity import MmHasher, content_digest

MakeUnit = Callable[[], Awaitable[UnitData]]
OnReady = Callable[[bytes, bytes], None]  # It takes an mm_hash and its entry, empty if stored.
# A file's mm_hashes, and a function that makes each unit. A file sent as a handle has no functions.
FileUnits = tuple[Sequence[bytes], Sequence[MakeUnit]]


def hash_units(units: Sequence[UnitData], mm_hasher: MmHasher) -> FileUnits:
    """Returns units that are already in memory as one file's."""

    async def make(unit: UnitData) -> UnitData:
        return unit

    hashes = [mm_hasher.mm_hash(content_digest(unit)) for unit in units]
    return hashes, [partial(make, unit) for unit in units]


@dataclass(frozen=True)
class EncodeResult:
    """Where and when a unit was encoded."""

    replica: str
    started: float
    ended: float
    entry: bytes  # The serialised embedding is here only if the store does not have it.


Encoding = asyncio.Task[EncodeResult | None]  # The result is None for a hit in the store.


@dataclass(frozen=True)
class _EncodeJob:
    mm_hash: bytes
    make: MakeUnit
    adapter: LoraAdapter
    direct: bool
    counts_reuse: bool


@dataclass
class _SharedEncode:
    task: Encoding
    position: QueuePosition
    direct: bool
    waiters: int = 0


class EncodeCoordinator:
    """Runs a gateway's encodings, one for each mm_hash however many requests need it."""

    def __init__(
        self, peers: PeerRegistry, ec: EcConnector, metrics: Metrics, stores: bool
    ) -> None:
        """`stores` says that entries belong in the store, so one in a reply counts as a fault."""
        self._peers, self.ec, self._metrics, self._stores = peers, ec, metrics, stores
        self._shared: dict[bytes, _SharedEncode] = {}
        self._quarantine = asyncio.Lock()
        self.dispatcher = EncoderDispatcher(peers)

    def __len__(self) -> int:
        return len(self._shared)

    @contextlib.contextmanager
    def claim(
        self,
        units: Mapping[bytes, MakeUnit],
        direct: bool,
        ctx: RequestContext,
        counts_reuse: bool = True,
    ) -> Iterator[list[Encoding]]:
        """Yields a task for each hash. Do not cancel one: that happens when its last claim ends.

        With `direct`, entries bypass the store, which may have failed them, and come in the result.
        """
        hashes, priority = list(units), ctx.priority

        def can_join(mm_hash: bytes) -> bool:
            shared = self._shared.get(mm_hash)
            return shared is not None and not shared.task.done() and shared.direct >= direct

        new = [mm_hash for mm_hash in hashes if not can_join(mm_hash)]
        if counts_reuse:
            self._metrics.reused_units.labels("shared").inc(len(hashes) - len(new))
        stored = asyncio.create_task(self._find_stored([] if direct else new))
        for mm_hash in new:
            position = self.dispatcher.new_position(priority)
            job = _EncodeJob(mm_hash, units[mm_hash], ctx.adapter, direct, counts_reuse)
            task = asyncio.create_task(self._encode_if_missing(job, stored, position))
            self._shared[mm_hash] = _SharedEncode(task, position, direct)
        claimed = {mm_hash: self._shared[mm_hash] for mm_hash in hashes}
        for shared in claimed.values():
            shared.waiters += 1
            self.dispatcher.promote(shared.position, priority)
        try:
            yield [claimed[mm_hash].task for mm_hash in hashes]
        finally:
            for mm_hash, shared in claimed.items():
                shared.waiters -= 1
                if shared.waiters:
                    continue
                if not shared.task.cancel() and not shared.task.cancelled():
                    shared.task.exception()  # Otherwise asyncio logs it as never retrieved.
                if self._shared.get(mm_hash) is shared:
                    del self._shared[mm_hash]

    async def _find_stored(self, hashes: list[bytes]) -> set[bytes]:
        present = await self.ec.has(hashes) if hashes else []
        return {mm_hash for mm_hash, has in zip(hashes, present, strict=True) if has}

    async def _encode_if_missing(
        self, job: _EncodeJob, stored: asyncio.Task[set[bytes]], position: QueuePosition
    ) -> EncodeResult | None:
        if job.mm_hash in await asyncio.shield(stored):
            if job.counts_reuse:
                self._metrics.reused_units.labels("store").inc()
            return None
        retries, queued = RetryPolicy(self._peers, self._quarantine), time.monotonic()
        while True:
            try:
                async with (
                    retries.attempt(),
                    self.dispatcher.acquire(position) as peer,
                    job.adapter.send_if_missing("encoder"),
                ):
                    encoded = await self._encode(peer, job)
                    self._metrics.unit_wait_seconds.observe(encoded.started - queued)
                    return encoded
            except PeerError as error:
                error.raise_if_final()
                retries.record_failure(str(error), error.accepted)

    async def _encode(self, peer: Peer, job: _EncodeJob) -> EncodeResult:
        unit = await job.make()  # The unit is made this late so that the queue holds no pixels.
        request = encoder_pb2.EncodeRequest(
            compatibility_id=self._peers.compatibility_id,
            mm_hash=job.mm_hash,
            data=unit.data,
            shape=unit.shape,
            direct=job.direct,
            adapter=job.adapter.digest_of("encoder"),
        )
        sent, call = time.monotonic(), peer.encoder.Encode(request, metadata=peer.metadata)
        with contextlib.closing(peer.track(call)) as tracked:
            reply = await tracked.wait(call)
        self._metrics.encoded_units.inc()
        self._metrics.unit_seconds.observe(reply.encode_seconds)
        self._metrics.direct_units.inc(self._stores and bool(reply.entry))
        started = sent + reply.queue_seconds
        return EncodeResult(peer.status.id, started, time.monotonic(), reply.entry)


class EmbeddingProvider:
    """Gets one request's units encoded, when its task or its LM replica needs them."""

    def __init__(
        self,
        coordinator: EncodeCoordinator,
        files: Sequence[FileUnits],
        ctx: RequestContext,
        counts_reuse: bool = True,
    ) -> None:
        """Without `counts_reuse`, finding a unit is no hit: the request has had it encoded."""
        self._coordinator = coordinator
        self._files = files
        self._ctx = ctx
        self._counts_reuse = counts_reuse
        self._units = {h: make for file in files for h, make in zip(*file, strict=False)}

    async def ensure(self, hashes: Sequence[bytes], direct: bool, on_ready: OnReady) -> None:
        """Has these units encoded unless they are stored, and reports each as it is ready."""
        if from_handles := [mm_hash for mm_hash in hashes if mm_hash not in self._units]:
            await self._check_handles(from_handles, direct)
            for mm_hash in from_handles:
                on_ready(mm_hash, b"")
        units = {mm_hash: self._units[mm_hash] for mm_hash in hashes if mm_hash in self._units}
        timeline = self._ctx.timeline
        with self._coordinator.claim(units, direct, self._ctx, self._counts_reuse) as tasks:
            pending, done = dict(zip(tasks, units, strict=True)), asyncio.Queue[Encoding]()
            for task in tasks:
                task.add_done_callback(done.put_nowait)
            while pending:
                if encoded := (task := await done.get()).result():
                    self._ctx.result.usage.encoded_units += 1
                    timeline.add("encode", encoded.replica, encoded.started, 1, encoded.ended)
                on_ready(pending.pop(task), encoded.entry if encoded else b"")

    async def encode_directly(self, hashes: Sequence[bytes]) -> dict[bytes, bytes]:
        """Returns the units' entries by mm_hash, straight from the encoders."""
        entries: dict[bytes, bytes] = {}
        await self.ensure(hashes, True, entries.__setitem__)
        return entries

    async def _check_handles(self, needed: list[bytes], failed: bool) -> None:
        """Raises if a needed unit is gone, naming every such file so that one retry is enough."""
        known = list({h for hashes, _ in self._files for h in hashes} - self._units.keys())
        present = await self._coordinator.ec.has(known)
        gone = {mm_hash for mm_hash, has in zip(known, present, strict=True) if not has}
        if failed or not gone.isdisjoint(needed):
            gone.update(needed if failed else ())
            indexes = [i for i, (own, _) in enumerate(self._files) if not gone.isdisjoint(own)]
            raise media_not_found(indexes)
