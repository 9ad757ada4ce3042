"""Keeps each LM replica's CacheIndex current, at a cost that the cluster's size does not raise."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import grpc

from triptych.protos.internal import lm_pb2
from triptych.services.config.topology import State
from triptych.services.gateway.routing.cache_index import CacheIndex, Prefix
from triptych.services.gateway.routing.peer import Peer

# Up to so many replicas report every block. Twice as many report one block in two, and so on.
EXACT_REPLICAS = 16
# The most that all replicas together report of one tier. A key takes about 100 bytes.
MAX_KEYS = 1 << 21
MAX_REPORTS_PER_SECOND = 512
RETRY_SECONDS = 1.0
# How much longer than the interval between reports a change may take to reach the gateway.
REPORT_DELAY_SECONDS = 1.0


def watch_request(scale: int) -> lm_pb2.WatchCacheRequest:
    """`scale` is a power of two, and at least the number of replicas and EXACT_REPLICAS."""
    return lm_pb2.WatchCacheRequest(
        one_in=scale // EXACT_REPLICAS,
        max_keys=MAX_KEYS // scale,
        interval_seconds=scale / MAX_REPORTS_PER_SECOND,
    )


@dataclass(frozen=True)
class _Watch:
    replica_id: str
    scale: int
    task: asyncio.Task[None]


class CacheWatcher:
    """Holds a `WatchCache` call to each ready LM replica, if there are several to choose among."""

    def __init__(self, prefix_cache: bool) -> None:
        self._prefix_cache = prefix_cache
        self._replicas = 0
        self.scale = EXACT_REPLICAS
        self._watches: dict[Peer, _Watch] = {}

    def prefix(self, hashes: Sequence[bytes]) -> Prefix:
        """Returns what to look up for a sequence with these block hashes."""
        if not self._prefix_cache:
            return Prefix(blocks=len(hashes))
        return Prefix.of(hashes, one_in=self.scale // EXACT_REPLICAS)

    def resize(self, replicas: int) -> None:
        """A new scale starts every watch again, so the scale shrinks only by a factor of four."""
        self._replicas = replicas
        if not self.scale // 4 < replicas <= self.scale:
            self.scale = max(EXACT_REPLICAS, 1 << (replicas - 1).bit_length())

    def follow(self, peer: Peer) -> None:
        """Starts, restarts or stops a peer's watch, as its status and the scale call for."""
        status = peer.status
        has_choice = self._prefix_cache and self._replicas > 1
        if not (has_choice and peer.listed and status.state == State.READY and peer.kv_capacity):
            return self.stop(peer)
        watch = self._watches.get(peer)
        if not watch or (watch.replica_id, watch.scale) != (status.id, self.scale):
            self.stop(peer)
            task = asyncio.create_task(_keep_watching(peer, watch_request(self.scale)))
            self._watches[peer] = _Watch(status.id, self.scale, task)

    def stop(self, peer: Peer) -> None:
        if watch := self._watches.pop(peer, None):
            watch.task.cancel()
            peer.cache.clear()


async def _keep_watching(peer: Peer, request: lm_pb2.WatchCacheRequest) -> None:
    period = request.interval_seconds + REPORT_DELAY_SECONDS
    expiry = asyncio.create_task(_keep_expiring(peer.cache, period))
    try:
        await _take_reports(peer, request)
    finally:
        expiry.cancel()


async def _keep_expiring(cache: CacheIndex, period: float) -> None:
    """This needs a timer, since a replica whose blocks do not change sends no reports."""
    while True:
        await asyncio.sleep(period)
        cache.expire()


async def _take_reports(peer: Peer, request: lm_pb2.WatchCacheRequest) -> None:
    with contextlib.suppress(grpc.aio.UsageError):  # The peer has left, and its channel has closed.
        while True:
            call = peer.lm.WatchCache(request, metadata=peer.metadata)
            try:
                async for report in call:
                    peer.cache.take_report(report)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                    return
            finally:
                call.cancel()
            peer.cache.clear()
            await asyncio.sleep(RETRY_SECONDS)
