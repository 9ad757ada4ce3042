"""The arithmetic of tenants' limits, and the ledger in which gateways add up what each has spent.

It does no I/O. Times are whole seconds on the caller's own clock, and messages hold only durations.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from triptych.protos.internal.replica_pb2 import QuotaSpending, SyncQuotaReply, SyncQuotaRequest

WINDOW_SECONDS = 60
MAX_DEBT_WINDOWS = 10
# A gateway that has been silent for longer is taken to be gone, and so are its running requests.
SILENCE_SECONDS = 5


class Window:
    """Amounts that each count until some second."""

    def __init__(self) -> None:
        self._amounts = Counter[int]()  # By the second in which they expire.

    def add(self, amount: int, expires: int) -> None:
        if amount:
            self._amounts[expires] += amount

    def add_durations(self, durations: Mapping[int, int], now: int) -> None:
        for seconds, amount in durations.items():
            self.add(amount, now + seconds)

    def durations(self, now: int) -> dict[int, int]:
        """Drops what has expired, and returns the rest by the seconds that it has left."""
        for expires in [expires for expires in self._amounts if expires <= now]:
            del self._amounts[expires]
        return {expires - now: amount for expires, amount in self._amounts.items()}

    def used(self, now: int) -> int:
        return sum(amount for expires, amount in self._amounts.items() if expires > now)

    def seconds_until_below(self, limit: int, now: int) -> int:
        used = self.used(now)
        wait = 0
        for seconds, amount in sorted(self.durations(now).items()):
            if used < limit:
                break
            used -= amount
            wait = seconds
        return wait


@dataclass
class Spending:
    """What counts against a tenant's limits, at one gateway or at several."""

    running: int = 0
    reserved_tokens: int = 0  # What the running requests are still expected to use.
    requests: Window = field(default_factory=Window)
    tokens: Window = field(default_factory=Window)

    @classmethod
    def from_message(cls, message: QuotaSpending, now: int) -> "Spending":
        spending = cls(message.running, message.reserved_tokens)
        spending.requests.add_durations(message.requests, now)
        spending.tokens.add_durations(message.tokens, now)
        return spending

    def to_message(self, now: int) -> QuotaSpending:
        return QuotaSpending(
            running=self.running,
            reserved_tokens=self.reserved_tokens,
            requests=self.requests.durations(now),
            tokens=self.tokens.durations(now),
        )

    def is_empty(self, now: int) -> bool:
        return not (self.running or self.requests.used(now) or self.tokens.used(now))

    def charge_tokens(self, tokens: int, *, used: int, limit: int, now: int) -> None:
        """Counts tokens for a minute. Those that take the cluster's `used` past the limit count
        for as many more minutes as it takes to earn them, so that an overshoot is repaid."""
        for windows in range(1, MAX_DEBT_WINDOWS):
            part = min(tokens, max(0, windows * limit - used))
            self.tokens.add(part, now + windows * WINDOW_SECONDS)
            tokens -= part
            used += part
            if not tokens:
                return
        self.tokens.add(tokens, now + MAX_DEBT_WINDOWS * WINDOW_SECONDS)


def total_of(parts: list[Spending], now: int) -> Spending:
    total = Spending()
    for part in parts:
        total.running += part.running
        total.reserved_tokens += part.reserved_tokens
        total.requests.add_durations(part.requests.durations(now), now)
        total.tokens.add_durations(part.tokens.durations(now), now)
    return total


def grant(request: SyncQuotaRequest, total: Spending, now: int) -> int:
    """Returns how many of the wanted requests may start, given the whole cluster's spending."""
    bounds = [request.wanted]
    if request.max_running:
        bounds.append(request.max_running - total.running)
    if request.requests_per_minute:
        bounds.append(request.requests_per_minute - total.requests.used(now))
    if request.tokens_per_minute:
        left = request.tokens_per_minute - total.tokens.used(now) - total.reserved_tokens
        bounds.append(math.ceil(left / max(1, request.tokens_each)))
    return max(0, min(bounds))


class Report(NamedTuple):
    """Spending as it was last heard of."""

    spending: Spending
    heard_at: int

    def ended(self) -> Spending:
        """Returns what still counts if all of its requests have ended since."""
        return Spending(requests=self.spending.requests, tokens=self.spending.tokens)

    def at(self, now: int) -> Spending:
        return self.ended() if now - self.heard_at > SILENCE_SECONDS else self.spending


class QuotaLedger:
    """Holds each gateway's latest report of each tenant, and grants requests against their sum.

    Gateways repeat their whole reports every second, so a new ledger is complete within one.
    """

    def __init__(self) -> None:
        self._reports: dict[str, dict[str, Report]] = {}  # By tenant, and then by gateway.

    def sync(self, request: SyncQuotaRequest, now: int) -> SyncQuotaReply:
        reports = {
            gateway: report
            for gateway, report in self._reports.get(request.tenant, {}).items()
            if gateway != request.gateway_id and not report.at(now).is_empty(now)
        }
        others = total_of([report.at(now) for report in reports.values()], now)
        own = Spending.from_message(request.spending, now)
        granted = grant(request, total_of([own, others], now), now)
        own.running += granted
        own.reserved_tokens += granted * request.tokens_each
        own.requests.add(granted, now + WINDOW_SECONDS)
        reports[request.gateway_id] = Report(own, now)
        self._reports[request.tenant] = reports
        return SyncQuotaReply(granted=granted, others=others.to_message(now))
