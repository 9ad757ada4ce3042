"""The queue of units that wait for an encoder.

They wait here rather than at an encoder, so that a new or faster one takes its share at once.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass

from triptych.services.config.topology import Role
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.routing.peer import Peer
from triptych.services.gateway.routing.policy import assign_units
from triptych.services.gateway.routing.registry import PeerRegistry


@dataclass
class QueuePosition:
    """A unit's index in the queue. Its priority may change as it waits; a retry keeps its age."""

    priority: int
    age: int


class EncoderDispatcher:
    """Gives waiting units to encoders that have capacity, by priority and then by age."""

    def __init__(self, peers: PeerRegistry) -> None:
        self._peers = peers
        self._queue: list[tuple[QueuePosition, asyncio.Future[Peer]]] = []
        self._ages = itertools.count()
        self.units = 0  # This counts the units that are waiting or being encoded.

    def new_position(self, priority: int) -> QueuePosition:
        return QueuePosition(priority, next(self._ages))

    @contextlib.asynccontextmanager
    async def acquire(self, position: QueuePosition) -> AsyncIterator[Peer]:
        """Waits for an encoder with capacity, and holds a slot there. Raises RequestError."""
        turn: asyncio.Future[Peer] = asyncio.get_running_loop().create_future()
        self._queue.append((position, turn))
        self.units += 1
        self._peers.notify()
        try:
            yield await turn
        finally:
            self.units -= 1
            if not turn.cancel() and not turn.cancelled() and not turn.exception():
                turn.result().units -= 1
            self._peers.notify()

    async def run(self) -> None:
        peers = self._peers
        while True:
            try:
                await peers.wait_for("encoder", self._is_unblocked)
                self._assign()
            except RequestError as error:
                self._prune()
                while self._queue:
                    self._queue.pop()[1].set_exception(error)
            await peers.changed()

    def _prune(self) -> int:
        self._queue = [(position, turn) for position, turn in self._queue if not turn.done()]
        return len(self._queue)

    def _is_unblocked(self) -> bool:
        return not self._prune() or bool(self._peers.ready(Role.ENCODER))

    def _assign(self) -> None:
        if self._queue:
            self._queue.sort(key=lambda waiter: (waiter[0].priority, waiter[0].age))
            for peer, index in assign_units(self._peers.ready(Role.ENCODER), len(self._queue)):
                self._queue.pop(index)[1].set_result(peer)
