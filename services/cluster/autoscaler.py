"""How many replicas each pool should have. It handles only numbers, and knows no Ray.

Each signal gives a load: the number of replicas that the work would just fill.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.services.config.topology import AUTO, Pool, Role, Size
from triptych.services.runtime.load import Load

# A queue is empty whenever there are enough replicas, so it cannot say how many are spare.
# The time that they are busy can. A replica counts as full at this share.
FULL_WHEN_BUSY = 0.9
BUSY_WINDOW_SECONDS = 30
# A pool shrinks only to a size that its recent peak would fill this far. The gap to 1 is what
# keeps a steady load from flapping.
SHRINK_TO = 0.85
UNMEASURED_UNIT_SECONDS = 1.0


class PoolScaler:
    """One pool's size, and the recent loads that decide it."""

    def __init__(self, size: int, now: float) -> None:
        self.size, self._since = size, now
        self.unit_seconds = UNMEASURED_UNIT_SECONDS  # Remembered while the pool is empty.
        self._loads: deque[tuple[float, float]] = deque()
        self._busy_totals: dict[str, float] = {}
        self._busy: deque[tuple[float, float]] = deque([(now, 0.0)])

    def busy_load(self, replicas: Sequence[ReplicaStatus], now: float) -> float:
        totals = {r.id: Load.of(r).busy_seconds for r in replicas}
        added = sum(total - self._busy_totals.get(id_, total) for id_, total in totals.items())
        self._busy_totals = totals
        self._busy.append((now, self._busy[-1][1] + added))
        while now - self._busy[1][0] >= BUSY_WINDOW_SECONDS:
            self._busy.popleft()
        (then, before), (_, after) = self._busy[0], self._busy[-1]
        return (after - before) / max(now - then, BUSY_WINDOW_SECONDS) / FULL_WHEN_BUSY

    def hold(self, size: int, now: float) -> None:
        self.size, self._since = size, now

    def follow(self, pool: Pool, load: float, now: float) -> None:
        grow, shrink = pool.scaling.grow_after_seconds, pool.scaling.shrink_after_seconds
        self._loads.append((now, load))
        while self._loads[0][0] < now - max(grow, shrink):
            self._loads.popleft()
        sustained = min(x for at, x in self._loads if at >= now - grow)
        peak = max(x for at, x in self._loads if at >= now - shrink)
        if self.size == 0 and load > 0:  # A request is waiting.
            self.size, self._since = 1, now
        elif sustained > self.size and now - self._since >= grow:
            # At most doubling, since a queue overstates the need while replicas are starting.
            self.size, self._since = min(math.ceil(sustained), 2 * self.size + 1), now
        elif now - self._since >= shrink:
            self.size = min(self.size, math.ceil(peak / SHRINK_TO))
        least, most = pool.bounds
        self.size = max(least, min(most, self.size))


class Autoscaler:
    """Chooses every pool's size from its config, its pin and its replicas' loads."""

    def __init__(self) -> None:
        self._scalers: dict[str, PoolScaler] = {}

    def sizes(
        self,
        pools: Mapping[str, Pool],
        pins: Mapping[str, Size],
        replicas: Mapping[str, Sequence[ReplicaStatus]],
        existing: Mapping[str, int],
        now: float,
    ) -> dict[str, int]:
        """`replicas` are the ready ones. A pool not seen before keeps its `existing` size."""
        wanted = {name: pins.get(name, pool.size) for name, pool in pools.items()}
        gateways = [r for n, p in pools.items() if p.role is Role.GATEWAY for r in replicas[n]]
        units: float = sum(Load.of(r).units_queued for r in gateways)
        # Pools of a fixed size take their part of the queue first, and the rest go in order.
        for name in sorted(pools, key=lambda name: wanted[name] == AUTO):
            pool, size, ready = pools[name], wanted[name], replicas[name]
            scaler = self._scalers.setdefault(name, PoolScaler(existing.get(name, 0), now))
            reports = list(map(Load.of, ready))
            load = max(scaler.busy_load(ready, now), _load(pool, reports))
            if pool.role is Role.ENCODER:
                if measured := sum(report.unit_seconds for report in reports):
                    scaler.unit_seconds = measured / len(ready)
                units_each = pool.scaling.queue_seconds / scaler.unit_seconds
                load = max(load, units / units_each)
                most = size if isinstance(size, int) else pool.bounds[1]
                units = max(0.0, units - most * units_each)
            if isinstance(size, int):
                scaler.hold(size, now)
            else:
                scaler.follow(pool, load, now)
        return {name: self._scalers[name].size for name in pools}


def _load(pool: Pool, reports: Sequence[Load]) -> float:
    """The number of replicas that the work reported by a pool's own replicas would fill."""
    targets = pool.scaling
    if pool.role is Role.GATEWAY:
        return sum(report.requests_running for report in reports) / targets.requests
    kv = latency = 0.0
    for report in (report for report in reports if report.kv_blocks):
        # A request cannot be split, so one replica's load is at most its number of requests.
        requests = report.requests_running + report.requests_waiting
        kv += min(requests, report.kv_blocks_used / report.kv_blocks / targets.kv_use)
        latency += min(report.requests_decoding, report.token_seconds / targets.token_seconds)
    queued = sum(report.prefill_tokens_queued for report in reports)
    return max(kv, latency, queued / targets.queue_tokens)
