"""The queue of units that wait for an encoder.

They wait here rather than at an encoder, so that a new or faster one takes its share at once.
"""

import asyncio
import bisect
import contextlib
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from operator import attrgetter

from triptych.services.config.topology import Role
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.routing.peer import Peer
from triptych.services.gateway.routing.policy import assign_units, pick_decoder
from triptych.services.gateway.routing.registry import PeerRegistry


@dataclass
class QueuePosition:
    """A unit's place in the queue. A retry keeps it, and only `promote` changes it."""

    priority: int
    age: int
    turn: asyncio.Future[Peer] | None = None  # While it is in the queue.


RANK = attrgetter("priority", "age")


class EncoderDispatcher:
    """Gives waiting units to encoders that have capacity, by priority and then by age."""

    def __init__(self, peers: PeerRegistry) -> None:
        self._peers = peers
        self._queue: list[QueuePosition] = []  # Always in order of RANK.
        self._ages = itertools.count()
        self.units = 0  # This counts the units that are waiting or being encoded.

    def new_position(self, priority: int) -> QueuePosition:
        return QueuePosition(priority, next(self._ages))

    def promote(self, position: QueuePosition, priority: int) -> None:
        """Raises a unit's priority, if a more urgent request has come to need it too."""
        if priority < position.priority:
            turn = self._dequeue(position)
            position.priority = priority
            if turn:
                self._enqueue(position, turn)

    @contextlib.asynccontextmanager
    async def acquire(self, position: QueuePosition) -> AsyncIterator[Peer]:
        """Waits for an encoder with capacity, and holds a slot there. Raises RequestError."""
        turn: asyncio.Future[Peer] = asyncio.get_running_loop().create_future()
        self._enqueue(position, turn)
        self.units += 1
        self._peers.notify()
        try:
            yield await turn
        finally:
            self.units -= 1
            self._dequeue(position)
            if not turn.cancel() and not turn.cancelled() and not turn.exception():
                turn.result().units -= 1
            self._peers.notify()

    @contextlib.asynccontextmanager
    async def decoder(self) -> AsyncIterator[Peer]:
        """Waits for an encoder to decode a file on. Raises RequestError.

        The file counts as a unit during the block, so that it wakes a pool that is at zero.
        """
        self.units += 1
        try:
            peers = self._peers
            yield pick_decoder(await peers.wait_for("encoder", lambda: peers.ready(Role.ENCODER)))
        finally:
            self.units -= 1

    async def run(self) -> None:
        peers = self._peers
        while True:
            try:
                await peers.wait_for(
                    "encoder", lambda: not self._queue or peers.ready(Role.ENCODER)
                )
                self.assign()
            except RequestError as error:
                while self._queue:
                    if (turn := self._dequeue(self._queue[-1])) and not turn.done():
                        turn.set_exception(error)
            await peers.changed()

    def assign(self) -> None:
        if not self._queue:
            return
        for peer, index in assign_units(self._peers.ready(Role.ENCODER), len(self._queue)):
            if (turn := self._dequeue(self._queue[index])) and not turn.done():
                turn.set_result(peer)
            else:  # It has just been cancelled. Its waiter is about to wake the dispatcher again.
                peer.units -= 1

    def _enqueue(self, position: QueuePosition, turn: asyncio.Future[Peer]) -> None:
        position.turn = turn
        bisect.insort(self._queue, position, key=RANK)

    def _dequeue(self, position: QueuePosition) -> asyncio.Future[Peer] | None:
        turn = position.turn
        position.turn = None
        if turn:
            del self._queue[bisect.bisect_left(self._queue, RANK(position), key=RANK)]
        return turn
