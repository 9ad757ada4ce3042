"""Which replicas to start and to retire next. It knows no Ray.

New weights come in three steps: replicas with the new compatibility id start, gateways switch new
requests to them, and the old replicas go once the last old request has ended.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from triptych.services.config.topology import Pool, Role


@dataclass(frozen=True)
class ReplicaView:
    name: str
    pool: str
    role: Role
    # It runs the wanted settings and code. A gateway can be current and serve the old model.
    current: bool
    # A worker's compatibility id, or the one that a gateway gives new requests; if known.
    model: str
    ready: bool
    retiring: bool = False
    old_requests: bool = False  # For a gateway: some of an earlier model still run.


@dataclass
class RolloutStep:
    switch: bool  # Gateways may serve the wanted model.
    start: list[str] = field(default_factory=list)  # A pool's name for each replica.
    retire: list[str] = field(default_factory=list)


def next_step(
    members: Sequence[ReplicaView],
    pools: Mapping[str, Pool],
    sizes: Mapping[str, int],
    model: str,
    in_place: bool,
) -> RolloutStep:
    """With `in_place`, a pool that computes never has more replicas than its size."""
    gateways = [m for m in members if m.role is Role.GATEWAY]
    served = {gateway.model for gateway in gateways if gateway.model}
    old_requests = any(gateway.old_requests for gateway in gateways)
    staying = [m for m in members if not m.retiring]

    def is_tight(name: str) -> bool:
        return in_place and name in pools and pools[name].role not in (Role.GATEWAY, Role.STORE)

    def can_take_over(name: str) -> bool:
        ready = sum(m.pool == name and m.current and m.ready for m in staying)
        return ready >= (sizes[name] // 2 if is_tight(name) else sizes[name])

    workers_ready = all(can_take_over(n) for n, p in pools.items() if p.role is not Role.GATEWAY)
    step = RolloutStep(switch=workers_ready or not served or model in served)

    def is_spare(old: ReplicaView) -> bool:
        if old.role not in (Role.GATEWAY, Role.STORE) and old.model != model:
            return old.model not in served and not old_requests
        return can_take_over(old.pool) if old.pool in pools else all(map(can_take_over, pools))

    for name in {*pools, *(m.pool for m in staying)}:
        size = sizes.get(name, 0)
        # Those that are not ready come last, and so go first.
        here = sorted((m for m in staying if m.pool == name), key=lambda m: not m.ready)
        current = [m for m in here if m.current]
        kept = [m for m in here if not m.current and not is_spare(m)]
        if is_tight(name):
            kept = kept[: max(1, size - size // 2)]
        keep = {m.name for m in current[:size] + kept}
        step.retire += [m.name for m in here if m.name not in keep]

        if name in pools and (step.switch or pools[name].role is not Role.GATEWAY):
            # A retiring replica holds its accelerator until it has gone.
            taken = sum(m.pool == name for m in members) if is_tight(name) else len(current)
            step.start += [name] * (size - taken)
    return step
