"""Finds the cluster's replicas, and polls each for its state and load."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TypeVar

import grpc

from triptych.connectors.channels import ChannelConfig, is_own_cancellation
from triptych.protos.internal import replica_pb2
from triptych.services.config.topology import Role, State
from triptych.services.gateway.request.errors import unavailable
from triptych.services.gateway.routing.cache_watch import CacheWatcher
from triptych.services.gateway.routing.peer import Peer
from triptych.services.gateway.routing.policy import prefill_candidates
from triptych.services.runtime.directory import ClusterDirectory

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
EAGER_POLL_SECONDS = 0.2

T = TypeVar("T")


class PeerRegistry:
    """One model's replicas, and the stores. Only ready ones of its compatibility id get work."""

    def __init__(
        self,
        directory: ClusterDirectory,
        compatibility_id: str,
        wait_seconds: float,
        channel_config: ChannelConfig,
        model_key: str = "",
        prefix_cache: bool = True,
    ) -> None:
        self._model_key = model_key
        self._directory = directory
        self._channel_config = channel_config
        self.compatibility_id = compatibility_id
        self.wait_seconds = wait_seconds
        self.caches = CacheWatcher(prefix_cache)
        self._peers: dict[str, Peer] = {}
        self._pollers: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        # These are cached until a peer changes, so that routing does not scan every peer.
        self._ready: dict[Role, list[Peer]] = {}
        self._context_length: int | None = None

    def _on_peer_change(self) -> None:
        self._ready = {}
        self._context_length = None
        self.notify()

    def all(self) -> list[Peer]:
        return list(self._peers.values())

    def ready(self, stage: Role) -> list[Peer]:
        if stage not in self._ready:
            peers = (peer for peer in self._peers.values() if peer.listed and peer.serves(stage))
            self._ready[stage] = [peer for peer in peers if peer.status.state == State.READY]
        return self._ready[stage]

    def prefill_candidates(self) -> list[Peer]:
        return prefill_candidates(self.ready)

    def ready_count(self) -> int:
        return sum(len(self.ready(stage)) for stage in (Role.ENCODER, Role.PREFILL, Role.DECODE))

    def context_length(self) -> int:
        """Returns the LM replicas' shortest context, since a request may move among them; or 0."""
        if self._context_length is None:
            stages = (Role.PREFILL, Role.DECODE) if self.prefill_candidates() else ()
            peers = (peer for stage in stages for peer in self.ready(stage))
            self._context_length = min((p.context_length for p in peers), default=0)
        return self._context_length

    async def wait_for_context_length(self) -> int:
        return await self.wait_for("prefill or decode", self.context_length)

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    async def wait_for(self, what: str, find: Callable[[], T]) -> T:
        """Returns `find()` once it is true. Raises RequestError if no replica comes in time."""
        if found := find():
            return found
        self._directory.note_waiting()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.wait_seconds):
                while not (found := find()):
                    await self.changed()
                return found
        raise unavailable(f"no {what} replica has been ready for {self.wait_seconds:g} s")

    async def follow_directory(self) -> None:
        """Keeps a poller running for each listed replica, so that a frozen one delays no other."""
        try:
            while True:
                self._read_directory()
                await asyncio.sleep(EAGER_POLL_SECONDS)
        finally:
            for poller in self._pollers.values():
                poller.cancel()

    def _read_directory(self) -> None:
        listed = {*self._directory.stores, *self._directory.peers_of(self._model_key)}
        for address in listed - self._peers.keys():
            self._peers[address] = Peer(address, self._channel_config, self._on_peer_change)
            self._pollers[address] = asyncio.create_task(self._keep_polling(self._peers[address]))
        for address, peer in list(self._peers.items()):
            if peer.listed != (address in listed):
                peer.listed = not peer.listed
                self._on_peer_change()
            pool = self._directory.peer_pools.get(address)
            if pool and peer.status.state == State.READY and str(pool) != peer.status.pool:
                peer.poll_due.set()  # The replica has switched roles.
            unwanted = not peer.listed or self._needs_new_channel(peer)
            has_background = peer.background_units or peer.background_streams
            if unwanted and not (peer.units or peer.files or peer.streams or has_background):
                del self._peers[address]
                self._pollers.pop(address).cancel()
        self._watch_caches()

    def _watch_caches(self) -> None:
        """A replica that is starting may be an LM one, so the others report before it is ready."""
        others = (Role.ENCODER, Role.STORE)
        peers = [peer for peer in self._peers.values() if peer.status.role not in others]
        self.caches.resize(len(peers))
        for peer in peers:
            self.caches.follow(peer)

    def _needs_new_channel(self, peer: Peer) -> bool:
        """Whether the peer's channel is trying to connect with a certificate since renewed."""
        return peer.is_connecting and peer.credentials is not self._channel_config.credentials()

    async def poll_all(self) -> None:
        """Returns once every listed peer has answered or failed to."""
        self._read_directory()
        await asyncio.gather(*map(self.poll, self.all()))

    async def _keep_polling(self, peer: Peer) -> None:
        try:
            while True:
                await self.poll(peer)
                peer.poll_due.clear()
                has_streams_to_move = peer.status.state == State.DRAINING and peer.streams
                is_urgent = peer.is_connecting or has_streams_to_move
                seconds = EAGER_POLL_SECONDS if is_urgent else POLL_SECONDS
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await peer.poll_due.wait()
        finally:
            self.caches.stop(peer)
            await peer.channel.close()

    async def poll(self, peer: Peer) -> None:
        own = peer.own_work()
        request = replica_pb2.DescribeRequest()
        timeout = self._channel_config.silence_seconds
        try:
            status = await peer.replica.Describe(request, timeout=timeout, metadata=peer.metadata)
        except grpc.aio.AioRpcError as error:
            refused = error.code() is grpc.StatusCode.UNAUTHENTICATED
            refused |= "TSI_PROTOCOL_FAILURE" in (error.details() or "")  # TLS has no status code.
            if refused and peer.status.state != State.UNREACHABLE:
                log.warning("%s refuses this gateway: %s.", peer.status.address, error.details())
            if refused or peer.status.state != State.STARTING:
                peer.mark_unreachable()
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                peer.fail_calls("it has stopped answering")
            return
        except grpc.aio.UsageError:
            return  # The peer has left, and its channel has closed.
        except asyncio.CancelledError:
            if is_own_cancellation():
                raise
            return  # The peer's channel has closed during the call.
        if status.role != Role.STORE and status.compatibility_id != self.compatibility_id:
            status.state = State.INCOMPATIBLE
            if peer.status.state != State.INCOMPATIBLE and not self._directory.pools:
                log.warning("%s has another model, precision or version; unused.", status.id)
        peer.update(status, own)
        self.caches.follow(peer)
