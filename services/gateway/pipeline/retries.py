"""How often, and how carefully, work is tried again after its replica is lost.

A loss counts as a strike only if the replica had taken the work, since only then can the work be
to blame. Work that shared a replica with a poisonous request gets the same strikes, so suspects go
on one at a time, and the innocent ones do not meet it again.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from triptych.services.gateway.request.errors import unavailable
from triptych.services.gateway.routing.registry import PeerRegistry

SUSPECT_STRIKES, MAX_STRIKES = 2, 3
# A suspect waits this long for lost replicas to come back, rather than risk the remaining ones.
RECOVERY_SECONDS = 30
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.02, 1.0


class RetryPolicy:
    """Paces the attempts at one generation or encoding, and counts its strikes."""

    def __init__(self, peers: PeerRegistry, quarantine: asyncio.Lock) -> None:
        self._peers, self._quarantine = peers, quarantine
        self._ready_count, self._holds_quarantine = peers.ready_count(), False
        self._strikes, self._backoff, self._failing_since = 0, 0.0, 0.0

    @property
    def has_strikes(self) -> bool:
        return self._strikes > 0

    @contextlib.asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        if self._backoff:
            await asyncio.sleep(self._backoff)
        if self._strikes >= SUSPECT_STRIKES:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RECOVERY_SECONDS):
                    while self._peers.ready_count() < self._ready_count:
                        await self._peers.changed()
            self._holds_quarantine = await self._quarantine.acquire()
        try:
            yield
        finally:
            self._leave_quarantine()

    def record_failure(self, cause: str, strike: bool) -> None:
        """Counts a failed attempt, and raises RequestError if no other is allowed."""
        self._strikes += strike
        self._backoff = min(MAX_BACKOFF_SECONDS, 2 * self._backoff + MIN_BACKOFF_SECONDS)
        self._failing_since = self._failing_since or time.monotonic()
        if self._strikes > MAX_STRIKES:
            raise unavailable(f"{self._strikes} replicas in a row failed on it, last {cause}")
        if not strike and time.monotonic() - self._failing_since > self._peers.wait_seconds:
            raise unavailable(f"no replica took it in {self._peers.wait_seconds:g} s; last {cause}")

    def note_progress(self) -> None:
        """Resets the backoff, once the work has advanced at all."""
        self._backoff = self._failing_since = 0.0

    def clear_strikes(self) -> None:
        """Clears the work of suspicion, once it has run well for long enough."""
        self._strikes = 0
        self._leave_quarantine()

    def _leave_quarantine(self) -> None:
        if self._holds_quarantine:
            self._holds_quarantine = False
            self._quarantine.release()
