"""The replicas that a gateway knows, and how each of them is."""

import asyncio
import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

import grpc

from triptych.connectors.channels import open_channel
from triptych.protos.internal import encoder_pb2_grpc, lm_pb2_grpc, replica_pb2, replica_pb2_grpc
from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.services.directory import Directory
from triptych.services.gateway.errors import unavailable
from triptych.services.topology import Role, State

log = logging.getLogger(__name__)

POLL_SECONDS, EAGER_POLL_SECONDS = 2.0, 0.1
POLL_TIMEOUT_SECONDS = 5

T = TypeVar("T")


class Peer:
    def __init__(self, address: str, changed: Callable[[], None]) -> None:
        self.status, self._changed = ReplicaStatus(address=address, state=State.STARTING), changed
        self.listed = True  # One that is not gets no new work.
        self.channel = open_channel(address)
        self.replica = replica_pb2_grpc.ReplicaStub(self.channel)
        self.encoder = encoder_pb2_grpc.EncoderStub(self.channel)
        self.lm = lm_pb2_grpc.LmStub(self.channel)
        # What this gateway has in flight there, which is fresher than any poll.
        self.units = self.streams = self.prefill_tokens = 0
        # As of the last poll: what other gateways have there, and an encoder's speed and room.
        self.others_units = self.others_streams = self.most_units = 0
        self.unit_seconds = 1.0
        # Prefix keys that were sent there, least recent first: a guess at its cache.
        self.prefixes: OrderedDict[bytes, None] = OrderedDict()

    def update(self, status: ReplicaStatus, units: int, streams: int) -> None:
        """`units` and `streams` are this gateway's own, when it asked."""
        if status.id != self.status.id:
            self.prefixes.clear()
        self.status = status
        running = self.gauge("requests_running") + self.gauge("requests_waiting")
        self.others_streams = max(0, int(running) - max(streams, self.streams))
        self.others_units = max(0, int(self.gauge("units_pending")) - max(units, self.units))
        self.most_units = 2 * int(self.gauge("batch_units"))  # So that it never idles between two.
        self.unit_seconds = self.gauge("unit_seconds") or 1.0
        self._changed()

    def gauge(self, name: str) -> float:
        return self.status.gauges.get(name, 0.0)

    def serves(self, stage: Role) -> bool:
        if stage is Role.ENCODER:
            return "encoder" in self.status.parts
        return self.status.role == stage or (stage, self.status.role) == (Role.PREFILL, Role.LM)

    def note_failure(self, error: grpc.aio.AioRpcError) -> None:
        """A replica that is gone or is not what it was gets no work until a poll clears it."""
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.FAILED_PRECONDITION):
            self.lose()

    def lose(self) -> None:
        self.status.state = State.UNREACHABLE
        self._changed()


class Peers:
    def __init__(self, directory: Directory, compatibility_id: str, wait_seconds: float) -> None:
        self._directory, self._wait_seconds = directory, wait_seconds
        self.compatibility_id = compatibility_id
        self._peers: dict[str, Peer] = {}
        self._pollers: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        # Worked out when first asked for after a change, so that routing does not scan every peer.
        self._ready: dict[Role, list[Peer]] = {}
        self._context_length: int | None = None

    def _reconsider(self) -> None:
        self._ready, self._context_length = {}, None
        self.notify()

    def all(self) -> list[Peer]:
        return list(self._peers.values())

    def ready(self, stage: Role) -> list[Peer]:
        if stage not in self._ready:
            peers = (peer for peer in self._peers.values() if peer.listed)
            self._ready[stage] = [
                peer for peer in peers if peer.status.state == State.READY and peer.serves(stage)
            ]
        return self._ready[stage]

    def prefillers(self) -> list[Peer]:
        """Those that can see a request through: a prefill replica needs a decode replica."""
        peers = self.ready(Role.PREFILL)
        return peers if self.ready(Role.DECODE) else self.ready(Role.LM)

    def context_length(self) -> int:
        """The shortest among the LM replicas, since a request may move between them; or 0."""
        if self._context_length is None:
            peers = self.ready(Role.PREFILL) + self.ready(Role.DECODE) if self.prefillers() else []
            self._context_length = int(min((p.gauge("context_length") for p in peers), default=0))
        return self._context_length

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    async def wait_for(self, what: str, find: Callable[[], T]) -> T:
        """Waits for a replacement, until `find` returns something true."""
        if found := find():
            return found
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._wait_seconds):
                while not (found := find()):
                    await self.changed()
                return found
        raise unavailable(f"no {what} replica has been ready for {self._wait_seconds:g} s")

    async def follow_directory(self) -> None:
        """Each peer has its own poller, so one that is frozen delays no other."""
        try:
            while True:
                self._read_directory()
                await asyncio.sleep(EAGER_POLL_SECONDS * 2)
        finally:
            for poller in self._pollers.values():
                poller.cancel()

    def _read_directory(self) -> None:
        listed = {*self._directory.stores, *self._directory.peers}
        for address in listed - self._peers.keys():
            peer = self._peers[address] = Peer(address, self._reconsider)
            self._pollers[address] = asyncio.create_task(self._keep_polling(peer))
        for address, peer in list(self._peers.items()):
            if peer.listed != (address in listed):
                peer.listed = not peer.listed
                self._reconsider()
            if not peer.listed and not peer.units and not peer.streams:
                del self._peers[address]
                self._pollers.pop(address).cancel()

    async def meet(self) -> None:
        """Returns once every listed peer has answered or failed to."""
        self._read_directory()
        await asyncio.gather(*map(self.poll, self.all()))

    async def _keep_polling(self, peer: Peer) -> None:
        try:
            while True:
                await self.poll(peer)
                starting = peer.status.state == State.STARTING
                await asyncio.sleep(EAGER_POLL_SECONDS if starting else POLL_SECONDS)
        finally:
            await peer.channel.close()

    async def poll(self, peer: Peer) -> None:
        own = peer.units, peer.streams
        try:
            request = replica_pb2.DescribeRequest()
            status = await peer.replica.Describe(request, timeout=POLL_TIMEOUT_SECONDS)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError):
            if peer.status.state != State.STARTING:
                peer.lose()
            return
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return  # The peer has left, and its channel has closed.
        if status.role != Role.STORE and status.compatibility_id != self.compatibility_id:
            status.state = State.INCOMPATIBLE
            if peer.status.state != State.INCOMPATIBLE and not self._directory.pools:
                log.warning("%s has another model, precision or version; unused.", status.id)
        peer.update(status, *own)
