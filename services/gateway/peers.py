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
from triptych.services.gateway.errors import unavailable
from triptych.services.topology import Directory, Role, State

log = logging.getLogger(__name__)

POLL_SECONDS, EAGER_POLL_SECONDS = 2.0, 0.1
POLL_TIMEOUT_SECONDS = 5

T = TypeVar("T")


class Peer:
    def __init__(self, address: str) -> None:
        self.status = ReplicaStatus(address=address, state=State.STARTING)
        self.channel = open_channel(address)
        self.replica = replica_pb2_grpc.ReplicaStub(self.channel)
        self.encoder = encoder_pb2_grpc.EncoderStub(self.channel)
        self.lm = lm_pb2_grpc.LmStub(self.channel)
        # What this gateway has in flight there, which is fresher than any poll.
        self.units = self.streams = self.prefill_tokens = 0
        # Prefix keys that were sent there, least recent first: a guess at its cache.
        self.prefixes: OrderedDict[bytes, None] = OrderedDict()

    def gauge(self, name: str) -> float:
        return self.status.gauges.get(name, 0.0)

    def serves(self, stage: Role) -> bool:
        if stage is Role.ENCODER:
            return "encoder" in self.status.parts
        return self.status.role == stage or (stage, self.status.role) == (Role.PREFILL, Role.LM)

    def note_failure(self, error: grpc.aio.AioRpcError) -> None:
        """A replica that is gone or is not what it was gets no work until a poll clears it."""
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.FAILED_PRECONDITION):
            self.status.state = State.UNREACHABLE


class Peers:
    def __init__(self, directory: Directory, compatibility_id: str, wait_seconds: float) -> None:
        self._directory, self._wait_seconds = directory, wait_seconds
        self.compatibility_id = compatibility_id
        self._peers: dict[str, Peer] = {}
        self._pollers: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    def all(self) -> list[Peer]:
        return list(self._peers.values())

    def ready(self, stage: Role) -> list[Peer]:
        return [
            p for p in self._peers.values() if p.status.state == State.READY and p.serves(stage)
        ]

    def prefillers(self) -> list[Peer]:
        """Those that can see a request through: a prefill replica needs a decode replica."""
        peers = self.ready(Role.PREFILL)
        return peers if self.ready(Role.DECODE) else [p for p in peers if p.status.role == Role.LM]

    def context_length(self) -> int:
        """The shortest among the LM replicas, since a request may move between them; or 0."""
        peers = self.ready(Role.PREFILL) + self.ready(Role.DECODE) if self.prefillers() else []
        return int(min((peer.gauge("context_length") for peer in peers), default=0))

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
                listed = dict.fromkeys([*self._directory.stores, *self._directory.peers])
                for address in listed.keys() - self._peers.keys():
                    peer = self._peers[address] = Peer(address)
                    self._pollers[address] = asyncio.create_task(self._keep_polling(peer))
                for address, peer in list(self._peers.items()):
                    if address not in listed and not peer.units and not peer.streams:
                        del self._peers[address]
                        self._pollers.pop(address).cancel()
                await asyncio.sleep(EAGER_POLL_SECONDS * 2)
        finally:
            for poller in self._pollers.values():
                poller.cancel()

    async def _keep_polling(self, peer: Peer) -> None:
        try:
            while True:
                await self.poll(peer)
                starting = peer.status.state == State.STARTING
                await asyncio.sleep(EAGER_POLL_SECONDS if starting else POLL_SECONDS)
        finally:
            await peer.channel.close()

    async def poll(self, peer: Peer) -> None:
        before = peer.status
        try:
            request = replica_pb2.DescribeRequest()
            status = await peer.replica.Describe(request, timeout=POLL_TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError:
            if before.state != State.STARTING:
                before.state = State.UNREACHABLE
        else:
            if status.role != Role.STORE and status.compatibility_id != self.compatibility_id:
                status.state = State.INCOMPATIBLE
                if before.state != State.INCOMPATIBLE:
                    log.warning("%s has another model, precision or version; unused.", status.id)
            if status.id != before.id:
                peer.prefixes.clear()
            peer.status = status
        self.notify()
