"""Decides when, and how far, each pool moves from its present size towards its target."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping

from triptych.services.cluster.sizing.allocation import Allocation, fullness
from triptych.services.cluster.sizing.observation import Observation, Sample
from triptych.services.config.topology import AUTO, PoolId, Scaling

# A pool shrinks only to a size that its recent peak would fill this far. The gap to 1 keeps a
# steady load from flapping.
SHRINK_TO = 0.85
# Devices move only to a pool that is at least FULL, and only if that divides the highest
# utilisation by GAIN.
FULL = 0.9
GAIN = 1.15
PATIENCE_SECONDS = 10  # A move must have been worth making for this long.
SETTLE_SECONDS = 300  # The longest that a move waits for the last one's replicas to start.


class Stabiliser:
    """Pools without a budget change size one by one. Pools that share one move all at once."""

    def __init__(self) -> None:
        self._history: dict[PoolId, deque[Sample]] = defaultdict(deque)
        # When each pool last grew, or was last held by a fixed size or a budget.
        self._waiting_since: dict[PoolId, float] = {}
        self._gained_at: dict[PoolId, float] = {}  # When each pool last took devices from another.
        self._moved_at = -math.inf
        self._due_since = math.inf  # Since when a move has been worth making.

    def protected(self, observed: Observation) -> set[PoolId]:
        """The pools that gained devices within their `shrink_after_seconds`, and so keep them."""
        return {
            name
            for name, pool in observed.pools.items()
            if observed.now - self._gained_at.get(name, -math.inf)
            < pool.config.scaling.shrink_after_seconds
        }

    def sizes(
        self, observed: Observation, allocations: Mapping[PoolId, Allocation]
    ) -> dict[PoolId, int]:
        moves = bool(observed.devices) and self._move_devices(observed, allocations)
        sizes = {}
        for name, pool in observed.pools.items():
            own = allocations[name]
            if pool.size == AUTO and not observed.devices:
                sizes[name] = self._follow(name, pool.config.scaling, own, observed.now)
            else:
                sizes[name] = own.target if moves else own.present
                self._waiting_since[name] = observed.now
        return sizes

    def _follow(self, name: PoolId, scaling: Scaling, own: Allocation, now: float) -> int:
        """Grows a pool for a need that has lasted, and shrinks it to what its recent peak needs."""
        history = self._history[name]
        history.append(Sample(now, own.need.replicas))
        while history[0].at < now - max(scaling.grow_after_seconds, scaling.shrink_after_seconds):
            history.popleft()
        lasting = min(p.value for p in history if p.at >= now - scaling.grow_after_seconds)
        peak = max(p.value for p in history if p.at >= now - scaling.shrink_after_seconds)
        waited = now - self._waiting_since.setdefault(name, now)
        wakes = own.present == 0 < own.target  # A request is waiting for the empty pool.
        if wakes or (lasting > own.present and waited >= scaling.grow_after_seconds):
            self._waiting_since[name] = now
            # A pool at most doubles, since a queue overstates the need while replicas start.
            return min(max(1, math.ceil(lasting)), 2 * own.present + 1, own.target)
        if waited >= scaling.shrink_after_seconds:
            return min(own.present, max(own.target, math.ceil(peak / SHRINK_TO)))
        return own.present

    def _move_devices(
        self, observed: Observation, allocations: Mapping[PoolId, Allocation]
    ) -> bool:
        """Returns whether the pools take their targets now, and notes the move if they do."""
        now = observed.now
        # Only the pools that would change count, so one at its bound holds up no other.
        changing = {name: own for name, own in allocations.items() if own.target != own.present}
        gaining = {name: own for name, own in changing.items() if own.target > own.present}
        before = max((fullness(own.need, own.present) for own in gaining.values()), default=0)
        after = max((fullness(own.need, own.target) for own in changing.values()), default=0)
        is_starting = any(
            pool.size == AUTO and len(pool.loads) < allocations[name].present
            for name, pool in observed.pools.items()
        )
        is_settling = is_starting and now < self._moved_at + SETTLE_SECONDS
        if is_settling or before < max(FULL, GAIN * after):
            self._due_since = math.inf
            return False
        self._due_since = min(self._due_since, now)
        if now - self._due_since < PATIENCE_SECONDS and before < math.inf:
            return False
        self._gained_at |= dict.fromkeys(gaining, now)
        self._moved_at = now
        self._due_since = math.inf
        return True
