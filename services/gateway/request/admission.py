"""Bounds the requests that a gateway holds, and their bytes. The rest are refused at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import TypeVar

from triptych.services.config.settings import Limits
from triptych.services.gateway.request.errors import overloaded, too_large, too_slow
from triptych.services.gateway.request.sampling import MAX_CHOICES

# Requests above this size may fill only part of the buffer, so that they starve no small one.
SMALL_BYTES = 1 << 20
LARGE_SHARE = 0.75
OVERHEAD_BYTES = 16 << 10  # What even an empty request costs.
# The shares of `limits.requests` that a priority below 0, of 0 and above 0 may fill.
URGENT_SHARE = 1.25
NORMAL_SHARE = 1.0
BACKGROUND_SHARE = 0.5

T = TypeVar("T")


class AdmissionControl:
    """Counts open calls, running requests and buffered bytes against a model's limits."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.tickets = self.running = self.bytes = 0

    @contextlib.contextmanager
    def enter(self) -> Iterator["AdmissionTicket"]:
        """Admits a call before its body is read. Raises RequestError."""
        self.check_capacity(priority=-1)
        ticket = AdmissionTicket(self)
        try:
            ticket.reserve(0)
            yield ticket
        finally:
            ticket.leave()

    def check_capacity(self, priority: int) -> None:
        share = URGENT_SHARE if priority < 0 else BACKGROUND_SHARE if priority else NORMAL_SHARE
        if self.running >= self.limits.requests * share:
            raise overloaded(f"{self.running} requests are running (limits.requests)")


class AdmissionTicket:
    """One request's share of the limits. Its bytes are its body's and its fetched files'."""

    def __init__(self, admission: AdmissionControl) -> None:
        self._join(admission)

    def _join(self, admission: AdmissionControl) -> None:
        self._admission = admission
        self.limits = admission.limits
        self.bytes = self.choices = 0
        admission.tickets += 1
        admission.bytes += OVERHEAD_BYTES

    def leave(self) -> None:
        self._admission.tickets -= 1
        self._admission.running -= self.choices
        self._admission.bytes -= OVERHEAD_BYTES + self.bytes

    def move_to(self, admission: AdmissionControl) -> None:
        """Counts the request against its model's limits, now that it is known. Raises
        RequestError."""
        if admission is not self._admission:
            held = self.bytes
            self.leave()
            self._join(admission)
            self.reserve(held)

    def reserve(self, total: int) -> None:
        """Sets the request's bytes to `total`, up or down. Raises RequestError."""
        admission = self._admission
        limits = self.limits
        if total > limits.request_bytes:
            cause = f"the request is larger than {limits.request_mb:g} MiB (limits.request_mb)"
            raise too_large(cause)
        capacity = limits.buffered_mb * 2**20 * (LARGE_SHARE if total > SMALL_BYTES else 1)
        held = admission.bytes + total - self.bytes
        if held > capacity and total >= self.bytes and admission.tickets > 1:
            cause = f"other requests hold {admission.bytes >> 20} MiB (limits.buffered_mb)"
            raise overloaded(cause)
        admission.bytes = held
        self.bytes = total

    async def read(self, chunks: AsyncIterator[bytes], declared: int = 0) -> bytearray:
        """Reads a body, and adds it to the request's bytes before it is held. Raises RequestError.

        A `declared` length that is over a limit is refused before any of the body is read.
        """
        before = self.bytes
        self.reserve(before + declared)
        body = bytearray()
        async for chunk in chunks:
            if len(body) + len(chunk) > declared:
                self.reserve(before + len(body) + len(chunk))
            body += chunk
        return body

    async def client_io(self, transfer: Awaitable[T]) -> T:
        """Awaits a read from or a write to the client, for at most `limits.client_seconds`."""
        try:
            async with asyncio.timeout(self.limits.client_seconds):
                return await transfer
        except TimeoutError:
            raise too_slow(self.limits.client_seconds) from None

    def start(self, priority: int, choices: int = 1) -> None:
        """Counts a parsed request as running. Until then, an idle connection takes no place."""
        self._admission.check_capacity(priority)
        self.choices = max(1, min(choices, MAX_CHOICES))
        self._admission.running += self.choices
