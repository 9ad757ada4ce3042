"""How far the replicas are from their release: for each pool, and for the whole cluster."""

from collections.abc import Collection, Sequence

from triptych.protos.v1.admin_pb2 import PoolStatus
from triptych.services.cluster.ray.placement import pending_reason
from triptych.services.cluster.ray.replica_handle import ReplicaHandle
from triptych.services.cluster.release import Release
from triptych.services.config.topology import AUTO, PoolState, Role, Size, State, model_of
from triptych.services.replica.launcher import UPDATING

PENDING_SECONDS = 2  # After this, a replica that has never answered may be unplaceable.


def pool_status(
    release: Release, name: str, size: int, pin: Size | None, every: Collection[ReplicaHandle]
) -> PoolStatus:
    pool, replicas = release.pools[name], [r for r in every if r.pool == name]
    current = [r for r in replicas if r.is_current(release) and not r.retiring]
    # One that is switching roles is ready once it says that it has.
    ready, leaving = (
        sum(r.ready and r.status.pool == name for r in current),
        len(replicas) - len(current),
    )
    state = PoolState.READY if ready == size and not leaving else PoolState.UPDATING
    pending = [r.silent_seconds for r in current if r.status.state == State.PENDING]
    seconds, message = max(pending, default=0), ""
    unopened = (model.message for r in current for model in r.status.models if model.message)
    if stuck := next((r for r in current if r.message), None):
        state, message = PoolState.FAILED if stuck.failed else PoolState.WAITING, stuck.message
    elif len(release.models) == 1 and (message := next(unopened, "")):
        state = PoolState.FAILED
    elif seconds > PENDING_SECONDS and (reason := pending_reason(pool, seconds)):
        state, message = PoolState.WAITING, reason
        if pool.ranks > 1 and release.config.cluster_tls:
            message += "; with cluster_tls, tensor_parallel ranks cannot span nodes"
    return PoolStatus(
        name=name,
        role=pool.role,
        device=pool.device,
        target=size,
        minimum=min(size, pool.minimum),
        ready=ready,
        leaving=leaving,
        autoscaling=(pool.size if pin is None else pin) == AUTO,
        message=message,
        state=state,
    )


def failed_models(
    release: Release, pools: Sequence[PoolStatus], gateways: Collection[ReplicaHandle]
) -> dict[str, str]:
    """Why each model has failed, by its key. A lone model's failure is the cluster's instead."""
    failures = {}
    for gateway in gateways if len(release.models) > 1 else ():
        for model in (m for m in gateway.status.models if m.message and m.key in release.models):
            failures[model.key] = f"the {gateway.pool} pool {model.message}"
    for pool in pools if len(release.models) > 1 else ():
        if pool.state == PoolState.FAILED and Role(pool.role).runs_model:
            failures[model_of(pool.name)] = f"the {pool.name} pool {pool.message}"
    return failures


def unsettled_pools(
    release: Release,
    pools: Sequence[PoolStatus],
    replicas: Collection[ReplicaHandle],
    failed: Collection[str],
) -> dict[str, PoolStatus]:
    """The pools that are not yet as they should be, apart from those of the `failed` models."""

    def counts(pool: str, role: str) -> bool:
        return not (Role(role).runs_model and model_of(pool) in failed)

    def is_behind(gateway: ReplicaHandle) -> bool:
        models = ((gateway.model(k), m) for k, m in release.models.items() if k not in failed)
        has_other = any(
            has.updating or has.compatibility_id != m.compatibility_id for has, m in models
        )
        return has_other or any(model.key not in release.models for model in gateway.status.models)

    unsettled = {p.name: p for p in pools if p.state != PoolState.READY and counts(p.name, p.role)}
    for r in replicas:
        is_dropped = r.pool not in release.pools and counts(r.pool, r.role)
        if is_dropped or (r.role is Role.GATEWAY and is_behind(r)):
            unsettled.setdefault(r.pool, UPDATING)
    return unsettled
