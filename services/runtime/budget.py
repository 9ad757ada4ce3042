"""A bounded amount of something, such as memory, that tasks wait for in order."""

import asyncio
import contextlib
import heapq
import itertools
from collections.abc import AsyncIterator


class Budget:
    """Serves the lowest priority first, and then the oldest. It belongs to one event loop."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._used = 0
        self._waiting: list[tuple[int, int, int, asyncio.Future[None]]] = []
        self._ages = itertools.count()

    async def take(self, amount: int, priority: int = 0) -> None:
        """An amount beyond the total waits until nothing else is taken."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (priority, next(self._ages), amount, turn))
        self._serve()
        try:
            await turn
        except asyncio.CancelledError:
            self.give_back(0 if turn.cancelled() else amount)
            raise

    def give_back(self, amount: int) -> None:
        self._used -= amount
        self._serve()

    @contextlib.asynccontextmanager
    async def holding(self, amount: int) -> AsyncIterator[None]:
        await self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)

    def _serve(self) -> None:
        while self._waiting:
            _, _, amount, turn = self._waiting[0]
            if not turn.cancelled():
                if self._used and self._used + amount > self.total:
                    return
                self._used += amount
                turn.set_result(None)
            heapq.heappop(self._waiting)
