"""How many replicas each pool should have. It handles only numbers, and knows no Ray.

Each signal gives a load: the number of replicas that the work would just fill.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.services.cluster.rebalancer import Rebalancer
from triptych.services.cluster.slo_needs import Need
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
BY_CONFIG = "the config gives that size"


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
    """Chooses the sizes of one model's pools, or of the shared ones, from their config, their pins
    and their loads."""

    def __init__(self) -> None:
        self._scalers: dict[str, PoolScaler] = {}
        self._rebalancer = Rebalancer()
        self.reasons: dict[str, tuple[str, str]] = {}  # A PoolChange's cause and reason, by pool.

    def sizes(
        self,
        pools: Mapping[str, Pool],
        pins: Mapping[str, Size],
        replicas: Mapping[str, Sequence[ReplicaStatus]],
        existing: Mapping[str, int],
        now: float,
        units: float = 0,
        needs: Mapping[str, Need] | None = None,
        devices: int | None = None,
    ) -> dict[str, int]:
        """`replicas` are the ready ones, and `units` those that gateways have queued. A pool not
        seen before keeps its `existing` size. One with a need follows that, and no threshold."""
        wanted, loads = {name: pins.get(name, pool.size) for name, pool in pools.items()}, {}
        # Pools of a fixed size take their part of the queue first, and the rest go in order.
        # An LM pool with an encoder takes what the encoder pools leave.
        for name in sorted(pools, key=lambda n: (pools[n].with_encoder, wanted[n] == AUTO)):
            pool, size, ready = pools[name], wanted[name], replicas[name]
            scaler = self._scalers.setdefault(name, PoolScaler(existing.get(name, 0), now))
            reports = list(map(Load.of, ready))
            signals = {"busy time": scaler.busy_load(ready, now)} | _loads(pool, reports)
            if pool.role is Role.ENCODER or pool.with_encoder:
                if measured := sum(report.unit_seconds for report in reports):
                    scaler.unit_seconds = measured / len(ready)
                units_each = pool.scaling.queue_seconds / scaler.unit_seconds
                signals["queue_seconds"] = units / units_each
                most = size if isinstance(size, int) else pool.bounds[1]
                units = max(0.0, units - most * units_each)
            signal, load = max(signals.items(), key=lambda item: item[1])
            self.reasons[name] = "load", f"by {signal}, its load is {load:.1f} replicas"
            if needs and (need := needs.get(name)):
                # An empty pool must not wait for the next need to be worked out.
                load = need.replicas or (0 if scaler.size else min(1, load))
                self.reasons[name] = "slo", need.reason
            if isinstance(size, int):
                scaler.hold(size, now)
                is_pin = name in pins
                self.reasons[name] = ("pin", "it was pinned") if is_pin else ("config", BY_CONFIG)
            elif devices:
                loads[name] = load
            else:
                scaler.follow(pool, load, now)
        if devices and loads:
            fixed = sum(s * pools[n].tensor_parallel for n, s in wanted.items() if s != AUTO)
            self._rebalance(
                {name: pools[name] for name in loads}, loads, replicas, devices - fixed, now
            )
        return {name: self._scalers[name].size for name in pools}

    def present_sizes(
        self, pools: Mapping[str, Pool], existing: Mapping[str, int]
    ) -> dict[str, int]:
        found = {name: max(existing[name], pool.bounds[0]) for name, pool in pools.items()}
        return found | {name: scaler.size for name, scaler in self._scalers.items()}

    def _rebalance(
        self,
        pools: Mapping[str, Pool],
        loads: Mapping[str, float],
        replicas: Mapping[str, Sequence[ReplicaStatus]],
        devices: int,
        now: float,
    ) -> None:
        sizes = {name: self._scalers[name].size for name in pools}
        ready = {name: len(replicas[name]) for name in pools}
        listed = ", ".join(f"{name} {load:.1f}" for name, load in loads.items())
        for name, size in self._rebalancer.sizes(pools, loads, sizes, ready, devices, now).items():
            self._scalers[name].hold(size, now)
            self.reasons[name] = "devices", f"of {devices} devices, the pools need: {listed}"


def _loads(pool: Pool, reports: Sequence[Load]) -> dict[str, float]:
    """The replicas that the work reported by a pool's own replicas would fill, by threshold."""
    targets = pool.scaling
    if pool.role is Role.GATEWAY:
        return {"requests": sum(report.requests_running for report in reports) / targets.requests}
    kv = latency = 0.0
    for report in (report for report in reports if report.kv_blocks):
        # A request cannot be split, so one replica's load is at most its number of requests.
        requests = report.requests_running + report.requests_waiting
        kv += min(requests, report.kv_blocks_used / report.kv_blocks / targets.kv_use)
        latency += min(report.requests_decoding, report.token_seconds / targets.token_seconds)
    queued = sum(report.prefill_tokens_queued for report in reports)
    return {"kv_use": kv, "token_seconds": latency, "queue_tokens": queued / targets.queue_tokens}
