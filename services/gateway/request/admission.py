"""Bounds the requests that a gateway holds, and their bytes. The rest are refused at once."""

import contextlib
from collections.abc import Iterator

from triptych.services.config.settings import Limits
from triptych.services.gateway.request.errors import overloaded, too_large
from triptych.services.gateway.request.sampling import MAX_CHOICES

# Requests above this size may fill only part of the buffer, so that they starve no small one.
SMALL_BYTES, LARGE_SHARE = 1 << 20, 0.75
OVERHEAD_BYTES = 16 << 10  # What even an empty request costs.
# Of `limits.requests`: for a priority below 0, of 0, and above 0.
URGENT_SHARE, NORMAL_SHARE, BACKGROUND_SHARE = 1.25, 1.0, 0.5


class AdmissionControl:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.tickets = self.running = self.bytes = 0

    @contextlib.contextmanager
    def enter(self) -> Iterator["AdmissionTicket"]:
        """Call before a request's body is read. Raises RequestError."""
        self.check_room(priority=-1)
        ticket = AdmissionTicket(self)
        self.tickets += 1
        self.bytes += OVERHEAD_BYTES
        try:
            ticket.reserve(0)
            yield ticket
        finally:
            self.tickets -= 1
            self.running -= ticket.runs
            self.bytes -= OVERHEAD_BYTES + ticket.bytes

    def check_room(self, priority: int) -> None:
        share = URGENT_SHARE if priority < 0 else BACKGROUND_SHARE if priority else NORMAL_SHARE
        if self.running >= self.limits.requests * share:
            raise overloaded(f"{self.running} requests are running (limits.requests)")


class AdmissionTicket:
    """One request's share. Its bytes are its body's, and those of the files fetched for it."""

    def __init__(self, admission: AdmissionControl) -> None:
        self._admission = admission
        self.bytes = self.runs = 0

    def reserve(self, total: int) -> None:
        """Sets its bytes, up or down. Raises RequestError."""
        admission, limits = self._admission, self._admission.limits
        if total > limits.request_bytes:
            raise too_large(
                f"the request is larger than {limits.request_mb:g} MiB (limits.request_mb)"
            )
        room = limits.buffered_mb * 2**20 * (LARGE_SHARE if total > SMALL_BYTES else 1)
        held = admission.bytes + total - self.bytes
        if held > room and total >= self.bytes and admission.tickets > 1:
            raise overloaded(
                f"other requests hold {admission.bytes >> 20} MiB (limits.buffered_mb)"
            )
        admission.bytes, self.bytes = held, total

    def run(self, priority: int, choices: int = 1) -> None:
        """Only now does it count as a request, so that idle connections take no places."""
        self._admission.check_room(priority)
        self.runs = max(1, min(choices, MAX_CHOICES))
        self._admission.running += self.runs
