"""Estimates each pool's need from its replicas' loads, by the thresholds under `scaling`."""

from collections import deque
from typing import NamedTuple

from triptych.services.cluster.sizing.observation import Need, Observation, ObservedPool
from triptych.services.config.topology import AUTO, PoolId, Role
from triptych.services.runtime.load import busy_seconds

# A queue is empty whenever there are enough replicas, so it cannot say how many are spare.
# Their busy time can. A replica counts as full when it is busy for this share of the time.
FULL_WHEN_BUSY = 0.9
BUSY_WINDOW_SECONDS = 30
UNMEASURED_UNIT_SECONDS = 1.0


class BusyTotal(NamedTuple):
    at: float
    seconds: float


class BusyWindow:
    """A pool's recent busy time, from the running totals that its replicas report."""

    def __init__(self, now: float) -> None:
        self._by_replica: dict[str, float] = {}
        self._totals = deque([BusyTotal(now, 0.0)])

    def full_replicas(self, pool: ObservedPool, now: float) -> float:
        reported = {replica: busy_seconds(load) for replica, load in pool.loads.items()}
        added = sum(busy - self._by_replica.get(id_, busy) for id_, busy in reported.items())
        self._by_replica = reported
        self._totals.append(BusyTotal(now, self._totals[-1].seconds + added))
        while now - self._totals[1].at >= BUSY_WINDOW_SECONDS:
            self._totals.popleft()
        busy = self._totals[-1].seconds - self._totals[0].seconds
        return busy / max(now - self._totals[0].at, BUSY_WINDOW_SECONDS) / FULL_WHEN_BUSY


class LoadNeeds:
    """A pool's need is the highest among its signals, each of which is counted in replicas."""

    def __init__(self) -> None:
        self._busy: dict[PoolId, BusyWindow] = {}
        self._unit_seconds: dict[PoolId, float] = {}  # An empty pool keeps its last.

    def estimate(self, observed: Observation) -> dict[PoolId, Need]:
        needs = {}
        units: float = observed.units_queued
        for name in sorted(observed.pools, key=lambda name: _turn(observed.pools[name])):
            pool = observed.pools[name]
            busy = self._busy.setdefault(name, BusyWindow(observed.now))
            signals = {"busy time": busy.full_replicas(pool, observed.now)} | _signals(pool)
            if pool.config.role is Role.ENCODER or pool.config.with_encoder:
                units_each = self._units_each(name, pool)
                signals["queue_seconds"] = units / units_each
                units = max(0.0, units - pool.bounds[1] * units_each)
            signal, load = max(signals.items(), key=lambda item: item[1])
            needs[name] = Need(load, "load", f"by {signal}, its load is {load:.1f} replicas")
        return needs

    def _units_each(self, name: PoolId, pool: ObservedPool) -> float:
        """The queued units that one of the pool's replicas can encode within `queue_seconds`."""
        if total := sum(load.encoder.unit_seconds for load in pool.loads.values()):
            self._unit_seconds[name] = total / len(pool.loads)
        unit_seconds = self._unit_seconds.get(name, UNMEASURED_UNIT_SECONDS)
        return pool.config.scaling.queue_seconds / unit_seconds


def _turn(pool: ObservedPool) -> tuple[bool, bool]:
    """Orders pools for their part of the queued units: encoder pools before LM pools that host an
    encoder, and among each those of a fixed size first."""
    return pool.config.with_encoder, pool.size == AUTO


def _signals(pool: ObservedPool) -> dict[str, float]:
    """The replicas that the work on a pool's own replicas would fill, by each threshold."""
    scaling = pool.config.scaling
    if pool.config.role is Role.GATEWAY:
        running = sum(load.gateway.requests_running for load in pool.loads.values())
        return {"requests": running / scaling.requests}
    signals = {"kv_use": 0.0, "token_seconds": 0.0, "queue_tokens": 0.0}
    for lm in (load.lm for load in pool.loads.values() if load.lm.kv_blocks):
        # A request cannot be split, so a replica's load is at most its number of requests.
        requests = lm.requests_running + lm.requests_waiting
        signals["kv_use"] += min(requests, lm.kv_blocks_used / lm.kv_blocks / scaling.kv_use)
        slowness = lm.token_seconds / scaling.token_seconds
        signals["token_seconds"] += min(lm.requests_decoding, slowness)
        signals["queue_tokens"] += lm.prefill_tokens_queued / scaling.queue_tokens
    return signals
