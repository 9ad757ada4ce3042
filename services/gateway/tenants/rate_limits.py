"""Tells a client where its tenant stands against its limits, in OpenAI's headers."""

from typing import NamedTuple

from triptych.services.config.settings import TenantLimits
from triptych.services.gateway.request.errors import RequestError, rate_limited
from triptych.services.runtime.quota import Spending


class _Gauge(NamedTuple):
    """One limit, and how much of it is in use."""

    key: str  # Under the tenant's `limits`.
    unit: str  # As the headers name it.
    limit: int
    used: int
    retry_seconds: int  # Until there may be room.
    reset_seconds: int  # Until all of it is free.


def _gauges(limits: TenantLimits, total: Spending, now: int) -> list[_Gauge]:
    gauges = []
    if limits.requests:
        gauges.append(
            _Gauge(
                key="requests",
                unit="requests",
                limit=limits.requests,
                used=total.running,
                retry_seconds=1,
                reset_seconds=1,
            )
        )
    for unit, limit, window, reserved in (
        ("requests", limits.requests_per_minute, total.requests, 0),
        ("tokens", limits.tokens_per_minute, total.tokens, total.reserved_tokens),
    ):
        if limit:
            gauges.append(
                _Gauge(
                    key=f"{unit}_per_minute",
                    unit=unit,
                    limit=limit,
                    used=window.used(now) + reserved,
                    retry_seconds=max(1, window.seconds_until_below(limit, now)),
                    reset_seconds=window.seconds_until_below(1, now),
                )
            )
    return gauges


def rate_limit_headers(limits: TenantLimits, total: Spending, now: int) -> dict[str, str]:
    """The headers for requests are of the limit for a minute, or else of the one at once."""
    headers = {}
    for gauge in _gauges(limits, total, now):
        headers[f"x-ratelimit-limit-{gauge.unit}"] = str(gauge.limit)
        headers[f"x-ratelimit-remaining-{gauge.unit}"] = str(max(0, gauge.limit - gauge.used))
        headers[f"x-ratelimit-reset-{gauge.unit}"] = _duration(gauge.reset_seconds)
    return headers


def is_exhausted(limits: TenantLimits, total: Spending, now: int) -> bool:
    return any(gauge.used >= gauge.limit for gauge in _gauges(limits, total, now))


def refusal(tenant: str, limits: TenantLimits, total: Spending, now: int) -> RequestError:
    """Names the limit that has been reached, or of several, the one that takes longest to clear."""
    gauges = _gauges(limits, total, now)
    gauge = max(gauges, key=lambda each: (each.used >= each.limit, each.retry_seconds))
    cause = f"{tenant} is at its limit of {gauge.limit} (tenants.{tenant}.limits.{gauge.key})"
    headers = rate_limit_headers(limits, total, now)
    headers["retry-after"] = str(gauge.retry_seconds)
    return rate_limited(cause, headers)


def _duration(seconds: int) -> str:
    """Writes a time as OpenAI does, such as 1s or 6m0s."""
    if seconds < 60:
        return f"{seconds}s"
    return f"{seconds // 60}m{seconds % 60}s"
