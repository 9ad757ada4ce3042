"""Prefill's side: holds a prompt's blocks under a lease, and serves them to decode."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
from torch import Tensor

from triptych.connectors import codec
from triptych.protos.internal import kv_pb2, kv_pb2_grpc

TRANSPORT = "grpc"


def frame_key(lease_id: str, start: int) -> bytes:
    return f"{lease_id}:{start}".encode()


def frame_length(ticket: kv_pb2.KvTicket, start: int, frame: Tensor) -> int:
    return frame.shape[2] if start < ticket.tokens else 1


@dataclass
class Lease:
    ticket: kv_pb2.KvTicket
    read: Callable[[int], Tensor]
    seconds: float
    expires: float = 0.0

    def renew(self) -> None:
        self.expires = time.monotonic() + self.seconds

    @property
    def remaining(self) -> float:
        return self.expires - time.monotonic()


class KvLeases(kv_pb2_grpc.KvServicer):
    """A prefill replica's leases, on one event loop. A frame is checked and copied with no await
    between, so a lease cannot end, and its blocks cannot be reused, in the middle of a read."""

    def __init__(self, address: str, seconds: float) -> None:
        self._address, self._seconds = address, seconds
        self._leases: dict[str, Lease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    @contextlib.contextmanager
    def grant(
        self, tokens: int, read: Callable[[int], Tensor], state_frames: int = 0
    ) -> Iterator[Lease]:
        """`read(start)` copies one frame of KV. It must stay valid until the context ends."""
        lease_id = secrets.token_hex(16)
        ticket = kv_pb2.KvTicket(
            transport=TRANSPORT,
            address=self._address,
            lease_id=lease_id,
            tokens=tokens,
            state_frames=state_frames,
        )
        lease = self._leases[lease_id] = Lease(ticket, read, self._seconds)
        lease.renew()
        try:
            yield lease
        finally:
            del self._leases[lease_id]

    async def Pull(
        self, request: kv_pb2.PullKvRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> AsyncIterator[kv_pb2.KvFrame]:
        start = request.start
        while (lease := self._leases.get(request.lease_id)) and lease.remaining > 0:
            if start >= lease.ticket.tokens + lease.ticket.state_frames:
                return
            kv = lease.read(start)
            entry = codec.encode(frame_key(request.lease_id, start), {"kv": kv})
            yield kv_pb2.KvFrame(start=start, entry=entry)
            start += frame_length(lease.ticket, start, kv)
            await asyncio.sleep(0)
        await context.abort(grpc.StatusCode.NOT_FOUND, "the lease has ended")
