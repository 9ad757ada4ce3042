"""The queue of units that wait for an encoder.

They wait here rather than at an encoder, so that a new or faster one takes its share at once.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from triptych.services.gateway.errors import RequestError
from triptych.services.gateway.peers import Peer, Peers
from triptych.services.gateway.routing import assign_units
from triptych.services.topology import Role


class Dispatcher:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._queue: list[asyncio.Future[Peer]] = []
        self.units = 0  # Waiting or with an encoder.

    @contextlib.asynccontextmanager
    async def encoder(self) -> AsyncIterator[Peer]:
        """Waits for a place at an encoder, and holds it. Raises RequestError."""
        turn: asyncio.Future[Peer] = asyncio.get_running_loop().create_future()
        self._queue.append(turn)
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
                await peers.wait_for("encoder", self._can_go_on)
                self._assign()
            except RequestError as error:
                while self._prune():
                    self._queue.pop().set_exception(error)
            await peers.changed()

    def _prune(self) -> int:
        self._queue = [turn for turn in self._queue if not turn.done()]
        return len(self._queue)

    def _can_go_on(self) -> bool:
        return not self._prune() or bool(self._peers.ready(Role.ENCODER))

    def _assign(self) -> None:
        if self._queue:
            for peer, place in assign_units(self._peers.ready(Role.ENCODER), len(self._queue)):
                self._queue.pop(place).set_result(peer)
