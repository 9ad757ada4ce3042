"""Turns needs into whole replicas, within pins, bounds and the budget of devices."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from triptych.services.cluster.sizing.observation import Need, Observation, ObservedPool
from triptych.services.config.topology import AUTO, PoolId


class Allocation(NamedTuple):
    """Two sizes that a pool may have. The stabiliser chooses one between them."""

    present: int  # Its last size, changed only as far as its pin, bounds or budget demand.
    target: int  # The size that serves its need best.
    need: Need  # The cause and reason are those of a change of size.


def allocate(
    observed: Observation,
    needs: Mapping[PoolId, Need],
    sizes: Mapping[PoolId, int],
    protected: Collection[PoolId],
) -> dict[PoolId, Allocation]:
    """`sizes` are the pools' last. A `protected` pool gives up no device to another."""
    pools = observed.pools
    allocations = {name: _bounded(pools[name], need, sizes[name]) for name, need in needs.items()}
    if observed.devices:
        fixed = {name: own.target for name, own in allocations.items() if pools[name].size != AUTO}
        sharing = {name: own for name, own in allocations.items() if name not in fixed}
        allocations |= _share(pools, sharing, observed.devices - _devices(pools, fixed), protected)
    return allocations


def fullness(need: Need, size: int) -> float:
    """A pool's utilisation at some size. An empty pool that has work is infinitely full."""
    if size:
        return need.replicas / size
    return math.inf if need.replicas else 0.0


def _bounded(pool: ObservedPool, need: Need, size: int) -> Allocation:
    if isinstance(pool.pin, int):
        need = need._replace(cause="pin", reason="it was pinned")
    elif pool.size != AUTO:
        need = need._replace(cause="config", reason="the config gives that size")
    least, most = pool.bounds
    target = min(max(math.ceil(need.replicas), least), most)
    return Allocation(present=min(max(size, least), most), target=target, need=need)


def _share(
    pools: Mapping[PoolId, ObservedPool],
    bounded: Mapping[PoolId, Allocation],
    devices: int,
    protected: Collection[PoolId],
) -> dict[PoolId, Allocation]:
    """Shares out all of the devices, so as to minimise the highest utilisation."""
    listed = ", ".join(f"{name} {own.need.replicas:.1f}" for name, own in bounded.items())
    reason = f"of {devices} devices, the pools need: {listed}"
    needs = {name: Need(own.need.replicas, "devices", reason) for name, own in bounded.items()}
    least = {name: pools[name].bounds[0] for name in bounded}
    last = {name: own.present for name, own in bounded.items()}
    present = _fill(pools, needs, last if _devices(pools, last) <= devices else least, devices)
    floors = {name: present[name] if name in protected else least[name] for name in bounded}
    target = _fill(pools, needs, floors, devices)
    return {name: Allocation(present[name], target[name], needs[name]) for name in bounded}


def _fill(
    pools: Mapping[PoolId, ObservedPool],
    needs: Mapping[PoolId, Need],
    start: Mapping[PoolId, int],
    devices: int,
) -> dict[PoolId, int]:
    """Adds replicas to the fullest pool, one at a time, until none fits."""
    sizes = dict(start)
    free = devices - _devices(pools, sizes)
    while True:
        fitting = (name for name in sizes if pools[name].config.tensor_parallel <= free)
        growable = [name for name in fitting if sizes[name] < pools[name].config.bounds[1]]
        if not growable:
            return sizes
        fullest = max(growable, key=lambda name: (fullness(needs[name], sizes[name]), -sizes[name]))
        sizes[fullest] += 1
        free -= pools[fullest].config.tensor_parallel


def _devices(pools: Mapping[PoolId, ObservedPool], sizes: Mapping[PoolId, int]) -> int:
    return sum(size * pools[name].config.tensor_parallel for name, size in sizes.items())
