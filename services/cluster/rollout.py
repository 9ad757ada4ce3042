"""Which replicas to start and to retire next. It knows no Ray.

New weights come in three steps: replicas with the new compatibility id start, gateways switch new
requests to them, and the old replicas go once the last old request has ended.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from triptych.services.config.topology import Pool, Role


@dataclass(frozen=True)
class ReplicaView:
    """What the rollout needs to know of one replica."""

    name: str
    pool: str
    role: Role
    # Whether it runs the wanted settings and code. A current gateway may serve the old model.
    current: bool
    # A worker's compatibility id, or the one that a gateway gives new requests; if known.
    model: str
    ready: bool
    retiring: bool = False
    old_requests: bool = False  # Whether a gateway still runs requests of an earlier model.


@dataclass
class RolloutStep:
    """What the supervisor should do at one tick."""

    switch: bool  # Gateways may serve the wanted model.
    start: list[str] = field(default_factory=list)  # A pool's name for each replica.
    retire: list[str] = field(default_factory=list)
    revive: list[str] = field(default_factory=list)  # Earlier models that get an encoder.


def next_step(
    replicas: Sequence[ReplicaView],
    pools: Mapping[str, Pool],
    sizes: Mapping[str, int],
    model: str,
    in_place: bool,
    earlier_encoders: Mapping[str, str] | None = None,
) -> RolloutStep:
    """With `in_place`, a pool that runs the model never has more replicas than its size, or one.

    `earlier_encoders` names the encoder pool of each earlier model that may still get work. Such
    a model keeps an encoder even if that pool is at zero, since the pool grows with new weights.
    """
    gateways = [r for r in replicas if r.role is Role.GATEWAY]
    served = {gateway.model for gateway in gateways if gateway.model}
    old_requests = any(gateway.old_requests for gateway in gateways)
    staying = [r for r in replicas if not r.retiring]

    def is_in_place(name: str) -> bool:
        return in_place and name in pools and pools[name].role.runs_model

    def can_take_over(name: str) -> bool:
        ready = sum(r.pool == name and r.current and r.ready for r in staying)
        return ready >= (sizes[name] // 2 if is_in_place(name) else sizes[name])

    workers_ready = all(can_take_over(n) for n, p in pools.items() if p.role is not Role.GATEWAY)
    step = RolloutStep(switch=workers_ready or not served or model in served)

    revived: Counter[str] = Counter()
    for earlier, name in (earlier_encoders or {}).items():
        has_one = any(r.role is Role.ENCODER and r.model == earlier for r in staying)
        held = sum(r.pool == name for r in replicas) + revived[name]
        if not has_one and not (is_in_place(name) and held):
            step.revive.append(earlier)
            revived[name] += 1

    def can_retire(old: ReplicaView) -> bool:
        if old.role.runs_model and old.model != model:
            return old.model not in served and not old_requests
        return can_take_over(old.pool) if old.pool in pools else all(map(can_take_over, pools))

    for name in {*pools, *(r.pool for r in staying)}:
        size = sizes.get(name, 0)
        # Replicas that are not ready are sorted last, and so are retired first.
        here = sorted((r for r in staying if r.pool == name), key=lambda r: not r.ready)
        current = [r for r in here if r.current]
        kept = [r for r in here if not r.current and not can_retire(r)]
        if is_in_place(name):
            kept = kept[: max(1, size - size // 2)]
        keep = {r.name for r in current[:size] + kept}
        step.retire += [r.name for r in here if r.name not in keep]

        if name in pools and (step.switch or pools[name].role is not Role.GATEWAY):
            # A retiring replica holds its accelerator until it has gone.
            held = sum(r.pool == name for r in replicas) + revived[name]
            taken = held if is_in_place(name) else len(current)
            step.start += [name] * (size - taken)
    return step


def role_switches(
    replicas: Sequence[ReplicaView], pools: Mapping[str, Pool], sizes: Mapping[str, int]
) -> dict[str, str]:
    """The pool that each replica should switch to, where one has too many and another that it can
    swap with too few. Give the least busy replicas first."""
    staying = [r for r in replicas if r.current and not r.retiring]
    spare = Counter(r.pool for r in staying)
    spare.subtract(sizes)
    switches = {}
    for replica in (r for r in staying if r.ready):
        own = pools[replica.pool]
        short = (
            name for name, pool in pools.items() if spare[name] < 0 and pool.can_swap_with(own)
        )
        if spare[replica.pool] > 0 and (target := next(short, None)):
            switches[replica.name] = target
            spare.update({replica.pool: -1, target: 1})
    return switches


def within_budget(
    starts: Sequence[str],
    replicas: Sequence[ReplicaView],
    pools: Mapping[str, Pool],
    sizes: Mapping[str, int],
    devices: int,
) -> list[str]:
    """The starts that fit the budget now. A retiring replica holds its devices until it has gone.
    Those that an upgrade is replacing do not count, since it needs room for both."""
    free = max(devices, sum(size * pools[name].tensor_parallel for name, size in sizes.items()))
    free -= sum(pools[r.pool].tensor_parallel for r in replicas if r.current)
    return [name for name in starts if (free := free - pools[name].tensor_parallel) >= 0]
