"""One replica, as a gateway sees it."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc

from triptych.connectors.channels import ChannelConfig, is_own_cancellation
from triptych.protos.internal import encoder_pb2_grpc, lm_pb2_grpc, replica_pb2, replica_pb2_grpc
from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.services.config.topology import Role, State
from triptych.services.gateway.request.errors import internal, invalid
from triptych.services.runtime.load import Load
from triptych.services.runtime.server import ACCEPTED

# The work would fail anywhere. Only a replica itself gives these, whereas gRPC may report a lost
# connection as INTERNAL or UNKNOWN.
FINAL_CODES = (
    grpc.StatusCode.DATA_LOSS,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.OUT_OF_RANGE,
)

T = TypeVar("T")


class PeerError(Exception):
    def __init__(self, peer: "Peer", code: grpc.StatusCode, cause: str | None, accepted: bool):
        super().__init__(f"{peer.status.id}: {cause}")
        self.peer, self.code, self.accepted, self._cause = peer, code, accepted, cause

    def raise_if_final(self) -> None:
        if self.code is grpc.StatusCode.OUT_OF_RANGE:
            raise invalid("", f"the request cannot go on: {self._cause}") from None
        if self.code in FINAL_CODES:
            raise internal(str(self)) from None


class Peer:
    def __init__(
        self, address: str, channel_config: ChannelConfig, changed: Callable[[bool], None]
    ) -> None:
        """`changed` is told whether the change bears on what work the peer can be given."""
        self.status, self._changed = ReplicaStatus(address=address, state=State.STARTING), changed
        self.load = Load()
        self.listed = True  # One that is not gets no new work.
        self.channel, self.metadata = channel_config.open(address), channel_config.metadata
        self.replica = replica_pb2_grpc.ReplicaStub(self.channel)
        self.encoder = encoder_pb2_grpc.EncoderStub(self.channel)
        self.lm = lm_pb2_grpc.LmStub(self.channel)
        self._adapter_uploads: dict[bytes, asyncio.Task[None]] = {}
        self.calls: set[TrackedCall] = set()
        # What this gateway has in flight there, which is fresher than any poll.
        self.units = self.streams = self.prefill_tokens = 0
        # As of the last poll: what other gateways have there, and an encoder's speed and room.
        self.others_units = self.others_streams = self.max_units = 0
        self.unit_seconds = 1.0
        # Prefix keys that were sent there, least recent first: a guess at its cache.
        self.prefixes: OrderedDict[bytes, None] = OrderedDict()

    def update(self, status: ReplicaStatus, units: int, streams: int) -> None:
        """`units` and `streams` are this gateway's own, when it asked."""
        before, self.status, self.load = self.status, status, Load.of(status)
        if status.id != before.id:
            self.prefixes.clear()
        running = self.load.requests_running + self.load.requests_waiting
        self.others_streams = max(0, running - max(streams, self.streams))
        self.others_units = max(0, self.load.units_pending - max(units, self.units))
        self.max_units = 2 * self.load.batch_units  # So that it never idles between two.
        self.unit_seconds = self.load.unit_seconds or 1.0
        self._changed((status.id, status.state) != (before.id, before.state))
        if status.state == State.STALLED:
            self.fail_calls("it has stalled")

    def serves(self, stage: Role) -> bool:
        if stage is Role.ENCODER:
            return "encoder" in self.status.parts
        return self.status.role == stage or (stage, self.status.role) == (Role.PREFILL, Role.LM)

    def mark_unreachable(self) -> None:
        """It gets no work until a poll clears it."""
        self.status.state = State.UNREACHABLE
        self._changed(True)

    def fail_calls(self, cause: str) -> None:
        """Fails the calls that it has, so that their work goes elsewhere."""
        for call in list(self.calls):
            call.cause = cause
            call.close()

    async def send_adapter(self, part: str, data: bytes) -> None:
        """Sends an adapter's part, once for all that wait. Raises PeerError."""

        async def put() -> None:
            request = replica_pb2.PutAdapterRequest(part=part, data=data)
            call = replica_pb2_grpc.AdaptersStub(self.channel).Put(request, metadata=self.metadata)
            try:
                with contextlib.closing(self.track(call)) as tracked:
                    await tracked.outcome(call)
            finally:
                del self._adapter_uploads[data]

        if data not in self._adapter_uploads:
            self._adapter_uploads[data] = asyncio.create_task(put())
        await asyncio.shield(self._adapter_uploads[data])

    def track(self, call: Any) -> "TrackedCall":
        self.calls.add(tracked := TrackedCall(self, call))
        return tracked


class TrackedCall:
    def __init__(self, peer: Peer, call: Any) -> None:
        self._peer, self._call = peer, call
        self.cause = "the call ended early"

    async def outcome(self, reading: Awaitable[T]) -> T:
        """Raises PeerError for every way in which the call can fail."""
        try:
            if (message := await reading) is not grpc.aio.EOF:
                return message
            code, cause = grpc.StatusCode.UNAVAILABLE, self.cause
        except grpc.aio.AioRpcError as error:
            code, cause = error.code(), error.details() or ""
            if code not in (*FINAL_CODES, grpc.StatusCode.ABORTED, grpc.StatusCode.NOT_FOUND):
                self._peer.mark_unreachable()
        except asyncio.CancelledError:
            if is_own_cancellation():
                raise
            code, cause = grpc.StatusCode.UNAVAILABLE, self.cause
        accepted = ACCEPTED[0] in await self._call.initial_metadata()
        raise PeerError(self._peer, code, cause, accepted)

    def close(self) -> None:
        self._peer.calls.discard(self)
        self._call.cancel()
