"""Which replicas to start and to retire next. It knows no Ray.

New weights come in three steps: replicas with the new compatibility id start, gateways switch new
requests to them, and the old replicas go once the last old request has ended.

New code takes the same steps, for the whole cluster. Another release's replicas all count as one
earlier model, which its gateways serve until they have drained. So the new workers and stores start
beside them, the new gateways start last, and the old workers outlast the old gateways.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from triptych.services.config.topology import Pool, PoolId, Role

OTHER_RELEASE = "other release"  # Stands for the model of a replica that runs other code.


@dataclass(frozen=True)
class ReplicaView:
    """What the rollout needs to know of one replica."""

    name: str
    pool: PoolId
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
    start: list[PoolId] = field(default_factory=list)  # A pool for each replica.
    retire: list[str] = field(default_factory=list)  # The replicas' names.
    # The earlier models that get an encoder, each with its pool.
    revive: dict[str, PoolId] = field(default_factory=dict)


def next_step(
    replicas: Sequence[ReplicaView],
    pools: Mapping[PoolId, Pool],
    sizes: Mapping[PoolId, int],
    model: str = "",
    in_place: bool = False,
    earlier_encoders: Mapping[str, PoolId] | None = None,
) -> RolloutStep:
    """With `in_place`, a pool that runs the model never has more replicas than its size, or one.

    `earlier_encoders` names the encoder pool of each earlier model that may still get work. Such
    a model keeps an encoder even if that pool is at zero, since the pool grows with new weights.
    """
    gateways = [r for r in replicas if r.role is Role.GATEWAY]
    served = {gateway.model for gateway in gateways if gateway.model}
    old_requests = any(gateway.old_requests for gateway in gateways)
    staying = [r for r in replicas if not r.retiring]
    held = Counter(r.pool for r in replicas)  # A retiring replica still holds its accelerator.
    in_place_pools = {id_ for id_, pool in pools.items() if in_place and pool.role.runs_model}

    def can_take_over(pool: PoolId) -> bool:
        ready = sum(r.pool == pool and r.current and r.ready for r in staying)
        return ready >= (sizes[pool] // 2 if pool in in_place_pools else sizes[pool])

    def can_retire(old: ReplicaView) -> bool:
        is_earlier_worker = old.role.runs_model and old.model != model
        if is_earlier_worker or (old.role is Role.STORE and old.model == OTHER_RELEASE):
            return old.model not in served and not old_requests
        return can_take_over(old.pool) if old.pool in pools else all(map(can_take_over, pools))

    workers_ready = all(
        can_take_over(id_) for id_, p in pools.items() if p.role is not Role.GATEWAY
    )
    step = RolloutStep(switch=workers_ready or not served or model in served)

    for earlier, pool in (earlier_encoders or {}).items():
        has_one = any(r.role is Role.ENCODER and r.model == earlier for r in staying)
        if not has_one and not (pool in in_place_pools and held[pool]):
            step.revive[earlier] = pool
            held[pool] += 1

    for pool in {*pools, *(r.pool for r in staying)}:
        size = sizes.get(pool, 0)
        # Replicas that are not ready are sorted last, and so are retired first.
        here = sorted((r for r in staying if r.pool == pool), key=lambda r: not r.ready)
        current = [r for r in here if r.current]
        kept = [r for r in here if not r.current and not can_retire(r)]
        if pool in in_place_pools:
            kept = kept[: max(1, size - size // 2)]
        keep = {r.name for r in current[:size] + kept}
        step.retire += [r.name for r in here if r.name not in keep]

        if pool in pools and (step.switch or pools[pool].role is not Role.GATEWAY):
            taken = held[pool] if pool in in_place_pools else len(current)
            step.start += [pool] * (size - taken)
    return step


def role_switches(
    replicas: Sequence[ReplicaView], pools: Mapping[PoolId, Pool], sizes: Mapping[PoolId, int]
) -> dict[str, PoolId]:
    """The pool that each replica should switch to, where one has too many and another that it can
    swap with too few. Give the least busy replicas first."""
    staying = [r for r in replicas if r.current and not r.retiring]
    spare = Counter(r.pool for r in staying)
    spare.subtract(sizes)
    switches = {}
    for replica in (r for r in staying if r.ready):
        own = pools[replica.pool]
        short = [id_ for id_, pool in pools.items() if spare[id_] < 0 and pool.can_swap_with(own)]
        if spare[replica.pool] > 0 and short:
            switches[replica.name] = short[0]
            spare.update({replica.pool: -1, short[0]: 1})
    return switches


def within_budget(
    starts: Sequence[PoolId],
    replicas: Sequence[ReplicaView],
    pools: Mapping[PoolId, Pool],
    sizes: Mapping[PoolId, int],
    devices: int,
) -> list[PoolId]:
    """The starts that fit the budget now. A retiring replica holds its devices until it has gone.
    Those that an upgrade is replacing do not count, since it needs room for both."""
    free = max(devices, sum(size * pools[id_].tensor_parallel for id_, size in sizes.items()))
    free -= sum(pools[r.pool].tensor_parallel for r in replicas if r.current)
    fitting = []
    for pool in starts:
        free -= pools[pool].tensor_parallel
        if free >= 0:
            fitting.append(pool)
    return fitting
