"""Splits a fixed number of devices between pools, by their loads. It handles only numbers."""

import math
from collections.abc import Mapping

from triptych.services.config.topology import Pool

# Devices move only if a pool is this full, and if that makes the fullest so much less so.
FULL, GAIN = 0.9, 1.15
PATIENCE_SECONDS = 10  # For this long, a move must have seemed right.
SETTLE_SECONDS = 300  # The longest that the next move waits for the last one's replicas to start.


def split(
    pools: Mapping[str, Pool], loads: Mapping[str, float], least: Mapping[str, int], devices: int
) -> dict[str, int]:
    """Starts from `least`, and gives replicas to the fullest pool until none fits."""
    sizes = dict(least)
    free = devices - _devices(pools, sizes)
    while able := [
        name
        for name, pool in pools.items()
        if sizes[name] < pool.bounds[1] and pool.tensor_parallel <= free
    ]:
        name = max(able, key=lambda name: (_fullness(loads[name], sizes[name]), -sizes[name]))
        sizes[name] += 1
        free -= pools[name].tensor_parallel
    return sizes


def _devices(pools: Mapping[str, Pool], sizes: Mapping[str, int]) -> int:
    return sum(sizes[name] * pool.tensor_parallel for name, pool in pools.items())


def _fullness(load: float, size: int) -> float:
    return load / size if size else math.inf if load else 0.0


class Rebalancer:
    """A pool that has gained keeps its size for its shrink_after_seconds, so none can flap."""

    def __init__(self) -> None:
        self._gained_at: dict[str, float] = {}
        self._moved_at = -math.inf
        self._due_since: float | None = None

    def sizes(
        self,
        pools: Mapping[str, Pool],
        loads: Mapping[str, float],
        sizes: Mapping[str, int],
        ready: Mapping[str, int],
        devices: int,
        now: float,
    ) -> dict[str, int]:
        """Returns the next sizes of these pools, which share so many devices."""
        least = {name: pool.bounds[0] for name, pool in pools.items()}
        bounded = {n: min(max(sizes[n], least[n]), pool.bounds[1]) for n, pool in pools.items()}
        sizes = split(
            pools, loads, bounded if _devices(pools, bounded) <= devices else least, devices
        )

        for name, pool in pools.items():
            if now < self._gained_at.get(name, -math.inf) + pool.scaling.shrink_after_seconds:
                least[name] = sizes[name]
        best = split(pools, loads, least, devices)
        # A pool that cannot grow must not keep the others from being balanced.
        gaining = [name for name in pools if best[name] > sizes[name]]
        changing = [name for name in pools if best[name] != sizes[name]]
        before = max((_fullness(loads[name], sizes[name]) for name in gaining), default=0)
        after = max((_fullness(loads[name], best[name]) for name in changing), default=0)
        is_starting = any(ready[name] < sizes[name] for name in pools)
        if before < max(FULL, GAIN * after) or (
            is_starting and now < self._moved_at + SETTLE_SECONDS
        ):
            self._due_since = None
            return sizes
        self._due_since = now if self._due_since is None else self._due_since
        if now - self._due_since < PATIENCE_SECONDS and before < math.inf:
            return sizes
        self._gained_at |= dict.fromkeys(gaining, now)
        self._moved_at, self._due_since = now, None
        return best
