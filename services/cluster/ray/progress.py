"""How far the replicas are from their release: for each pool, and for the whole cluster."""

from collections.abc import Collection, Sequence

from triptych.protos.v1.admin_pb2 import PoolStatus
from triptych.services.cluster.ray.named_replica import NamedReplica
from triptych.services.cluster.ray.placement import pending_reason
from triptych.services.cluster.ray.replica_handle import ReplicaHandle
from triptych.services.cluster.ray.replica_set import reporting
from triptych.services.cluster.release import Release
from triptych.services.config.topology import AUTO, Pool, PoolId, PoolState, Role, Size, State
from triptych.services.replica.launcher import UPDATING

PENDING_SECONDS = 2  # After this, a replica that has never answered may be unplaceable.


def pool_status(
    release: Release, pool_id: PoolId, size: int, pin: Size | None, every: Collection[NamedReplica]
) -> PoolStatus:
    pool = release.pools[pool_id]
    replicas = [replica for replica in every if replica.pool == pool_id]
    current = [r for r in reporting(replicas) if r.is_current(release) and not r.retiring]
    status = PoolStatus(
        name=str(pool_id),
        role=pool.role,
        device=pool.device,
        target=size,
        minimum=min(size, pool.minimum),
        # A replica that is switching roles is ready once it reports its new pool.
        ready=sum(r.ready and r.status.pool == str(pool_id) for r in current),
        leaving=len(replicas) - len(current),
        autoscaling=(pool.size if pin is None else pin) == AUTO,
    )
    is_complete = status.ready == size and not status.leaving
    status.state = PoolState.READY if is_complete else PoolState.UPDATING
    if trouble := _trouble(release, pool, current):
        status.state, status.message = trouble
    return status


def _trouble(
    release: Release, pool: Pool, replicas: Sequence[ReplicaHandle]
) -> tuple[PoolState, str] | None:
    """Whether a pool has failed, waits or downloads, and why."""
    for replica in replicas:
        if replica.message:
            return PoolState.FAILED if replica.failed else PoolState.WAITING, replica.message
    unopened = [model.message for r in replicas for model in r.status.models if model.message]
    if unopened and len(release.models) == 1:
        return PoolState.FAILED, unopened[0]
    for replica in replicas:
        if replica.download:
            return PoolState.UPDATING, f"is {replica.download}"
    seconds = max(
        (r.silent_seconds for r in replicas if r.status.state == State.PENDING), default=0
    )
    reason = pending_reason(pool, seconds) if seconds > PENDING_SECONDS else None
    if reason and pool.ranks > 1 and release.config.cluster_tls:
        reason += "; with cluster_tls, tensor_parallel ranks cannot span nodes"
    return (PoolState.WAITING, reason) if reason else None


def failed_models(
    release: Release, pools: Sequence[PoolStatus], gateways: Collection[ReplicaHandle]
) -> dict[str, str]:
    """Why each model has failed, by its key. A lone model's failure is the cluster's instead."""
    if len(release.models) == 1:
        return {}
    failures = {}
    for gateway in gateways:
        for model in gateway.status.models:
            if model.message and model.key in release.models:
                failures[model.key] = f"the {gateway.pool} pool {model.message}"
    for pool in pools:
        if pool.state == PoolState.FAILED and Role(pool.role).runs_model:
            failures[PoolId.parse(pool.name).model] = f"the {pool.name} pool {pool.message}"
    return failures


def unsettled_pools(
    release: Release,
    pools: Sequence[PoolStatus],
    replicas: Collection[NamedReplica],
    failed: Collection[str],
) -> dict[str, PoolStatus]:
    """The pools that are not yet as they should be, apart from those of the `failed` models."""

    def matters(pool: PoolId, role: Role) -> bool:
        return not (role.runs_model and pool.model in failed)

    unsettled = {
        pool.name: pool
        for pool in pools
        if pool.state != PoolState.READY and matters(PoolId.parse(pool.name), Role(pool.role))
    }
    dropped = [r for r in replicas if r.pool not in release.pools and matters(r.pool, r.role)]
    gateways = [r for r in reporting(replicas) if r.role is Role.GATEWAY]
    behind = [gateway for gateway in gateways if _is_behind(gateway, release, failed)]
    return {str(replica.pool): UPDATING for replica in (*dropped, *behind)} | unsettled


def _is_behind(gateway: ReplicaHandle, release: Release, failed: Collection[str]) -> bool:
    """Whether a gateway has yet to open a model's wanted version, or to close a removed model."""
    for key in release.models.keys() - set(failed):
        served = gateway.model(key)
        if served.updating or served.compatibility_id != release.models[key].compatibility_id:
            return True
    return any(model.key not in release.models for model in gateway.status.models)
