"""Reads a gRPC request within the gateway's budget of bytes.

gRPC does not say how large a message is until all of it is in memory. So calls read in turns, and
one that is slow gives up its turn and reserves the largest size that it could have.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from triptych.services.gateway.request.admission import (
    SMALL_BYTES,
    AdmissionControl,
    AdmissionTicket,
)
from triptych.services.gateway.request.complexity import check_protobuf
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.request.shared_limit import Claimant
from triptych.services.runtime.server import GrpcContext

TURN_SECONDS = 1.0
# gRPC reports a cancelled call first as the end of its messages, and only then cancels the handler.
# A handler that meets that end waits this long before it takes the end as the call's outcome.
CANCELLATION_SECONDS = 0.1

M = TypeVar("M", bound=Message)


class GrpcReader:
    """Reads and parses requests, and charges their bytes to their admission tickets."""

    def __init__(self, intake: AdmissionControl) -> None:
        self._intake = intake
        # Semaphores are kept by their number of turns, since the limits may change.
        self._turns: dict[int, asyncio.Semaphore] = {}
        self._own_turns: dict[tuple[Claimant, int], asyncio.Semaphore] = {}

    @contextlib.asynccontextmanager
    async def _turn(self, claimant: Claimant) -> AsyncIterator[None]:
        """Among several tenants, each leaves a turn free, so its slow calls delay no other's."""
        limits = self._intake.limits
        count = max(2, int(limits.buffered_mb / limits.request_mb / 2))
        own_count = count - 1 if claimant.fraction < 1 else count
        own_turns = self._own_turns.setdefault((claimant, count), asyncio.Semaphore(own_count))
        async with own_turns, self._turns.setdefault(count, asyncio.Semaphore(count)):
            yield

    async def read(self, context: GrpcContext, ticket: AdmissionTicket, kind: type[M]) -> M:
        limits = self._intake.limits
        with contextlib.ExitStack() as stack:
            async with self._turn(ticket.claimant):
                reading = asyncio.ensure_future(context.read())
                stack.callback(reading.cancel)
                await asyncio.wait([reading], timeout=TURN_SECONDS)
            if not reading.done():
                ticket.reserve(limits.request_bytes)
                await ticket.client_io(asyncio.wait([reading]))
        return await self.parse(reading.result(), ticket, kind)

    async def parse(self, data: object, ticket: AdmissionTicket, kind: type[M]) -> M:
        if not isinstance(data, bytes):
            await asyncio.sleep(CANCELLATION_SECONDS)
            raise invalid("", "the call has no request")
        ticket.reserve(len(data))
        if len(data) > SMALL_BYTES:
            return await asyncio.to_thread(self._parse, data, kind)
        return self._parse(data, kind)

    def _parse(self, data: bytes, kind: type[M]) -> M:
        check_protobuf(data, self._intake.limits, kind.DESCRIPTOR)  # type: ignore[arg-type]
        try:
            return kind.FromString(data)
        except DecodeError:
            raise invalid("", f"the message is not a {kind.__name__}") from None
