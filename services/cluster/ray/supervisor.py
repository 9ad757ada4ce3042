"""Keeps a cluster's actors in line with its release, and tells them of each other.

It keeps nothing that it cannot find again, so it may be killed and replaced at any time.
"""

import logging
import threading
import time

import ray

from triptych.protos.v1.admin_pb2 import ClusterStatus, PoolStatus
from triptych.services.cluster.ray.actor import GatewaySpec, ReplicaSpec
from triptych.services.cluster.ray.keeper import Keeper, forget_cluster
from triptych.services.cluster.ray.model_control import ModelControl, Pins, observe_pools
from triptych.services.cluster.ray.named_replica import (
    DRAIN_MARGIN_SECONDS,
    NamedReplica,
    find_actor,
    replica_names,
)
from triptych.services.cluster.ray.pins import PinRecords, pins_in_force
from triptych.services.cluster.ray.progress import failed_models, pool_status, unsettled_pools
from triptych.services.cluster.ray.replica_set import ReplicaSet, reporting
from triptych.services.cluster.release import Release
from triptych.services.cluster.rollout import next_step
from triptych.services.cluster.sizing.autoscaler import Autoscaler
from triptych.services.cluster.sizing.changes import SizeChanges
from triptych.services.cluster.sizing.observation import Observation
from triptych.services.config.topology import PoolId, Role, State
from triptych.services.replica.launcher import UPDATING, ClusterProgress

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
EAGER_TICK_SECONDS = 0.1  # While any pool is not as it should be.
NEWS_POLL_SECONDS = 0.05
DISCOVERY_SECONDS = 10  # How long a new supervisor waits to hear from the replicas that it finds.


class Supervisor:
    """The control loop. Its thread owns the replicas; others set `release` and read `progress`."""

    def __init__(self, release: Release, detached: bool) -> None:
        self.release = release
        self.progress = ClusterProgress({str(pool): UPDATING for pool in release.pools})
        self._replicas = ReplicaSet(detached)
        self._keeper = Keeper()
        self._changes = SizeChanges()
        self._autoscaler = Autoscaler(self._changes)  # For the shared pools.
        self._models: dict[str, ModelControl] = {}
        self._settled_at = 0.0  # When the last pool became ready.
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stops the control loop, and leaves the replicas running."""
        self._closing.set()
        self._thread.join(5)
        self._keeper.close()

    def _run(self) -> None:
        spec = None
        discovery_ends = time.monotonic() + DISCOVERY_SECONDS
        while not self._closing.is_set():
            try:
                self._replicas.discover(self.release.code)
                self._replicas.poll(spec, self.release)
                replicas = reporting(self._replicas.all())
                unheard = any(replica.status.state == State.PENDING for replica in replicas)
                has_heard = spec or not unheard or time.monotonic() > discovery_ends
                release = self.release
                self._keeper.follow(release, self._replicas.all())
                pin_records = self._keeper.pin_records
                if has_heard and pin_records is not None:  # Or pinned pools would shrink.
                    spec = self._reconcile(release, pin_records)
                self._pause(pin_records)
            except Exception:
                if self._closing.is_set():
                    return
                log.exception("The supervisor could not act; the replicas go on as they are.")
                self._closing.wait(5)

    def _pause(self, pin_records: PinRecords | None) -> None:
        """Waits for the next tick, which comes early for a new pin or a gateway's news."""
        seconds = TICK_SECONDS if self.progress.settled else EAGER_TICK_SECONDS
        for _ in range(round(seconds / NEWS_POLL_SECONDS)):
            if self._closing.wait(NEWS_POLL_SECONDS) or self._keeper.pin_records != pin_records:
                return
            if self._replicas.take_news():
                self._keeper.poll_soon()
                return

    def _reconcile(self, release: Release, pin_records: PinRecords) -> ReplicaSpec:
        """Starts and retires replicas, and returns what gateways should be told next."""
        self._replicas.reap(release.config)
        self._track_models(release)
        pins = pins_in_force(pin_records, release.pools)
        sizes: dict[PoolId, int] = {}
        for control in self._models.values():
            sizes |= control.reconcile(release, pins)
        sizes |= self._reconcile_shared(release, pins)

        pools = []
        for pool_id, pool in release.pools.items():
            status = pool_status(
                release, pool_id, sizes[pool_id], pins.get(pool_id), self._replicas.all()
            )
            status.changes.update(self._changes.counts[pool_id])
            if status.autoscaling and pool.role.runs_model and not status.message:
                status.message = self._models[pool_id.model].autoscaler.planner_failure
            pools.append(status)
        self._publish_progress(release, pools)
        return self._gateway_spec(release, pools)

    def _track_models(self, release: Release) -> None:
        """Keeps a control for each model that is wanted or still has workers."""
        running = [
            replica.pool.model for replica in self._replicas.all() if replica.role.runs_model
        ]
        for key in self._models.keys() - release.models.keys() - set(running):
            self._models.pop(key).served_configs.forget()
        for key in (*release.models, *running):
            if key not in self._models:
                self._models[key] = ModelControl(key, self._replicas, self._changes)

    def _reconcile_shared(self, release: Release, pins: Pins) -> dict[PoolId, int]:
        """Starts and retires gateways and stores, and returns their pools' sizes."""
        pools = release.config.shared_pools
        replicas = self._replicas.all()
        shared = [replica for replica in replicas if not replica.role.runs_model]
        observed = Observation(time.monotonic(), observe_pools(release, pools, shared, pins))
        sizes = self._autoscaler.sizes(observed)
        step = next_step([replica.view(release, None) for replica in shared], pools, sizes)
        # A store whose pool has left the config stays until the workers that use it have gone.
        is_upgrading = any(r.role.runs_model and not r.is_current(release) for r in replicas)
        for replica in shared:
            is_needed = is_upgrading and replica.role is Role.STORE and replica.pool not in pools
            if replica.name in step.retire and not is_needed:
                replica.retire()
        # A gateway starts only once each model has a version for it to serve.
        has_models = all(self._models[key].offer for key in release.models)
        for pool_id in step.start:
            if has_models or pools[pool_id].role is not Role.GATEWAY:
                self._replicas.start(release, pool_id)
        return sizes

    def _publish_progress(self, release: Release, pools: list[PoolStatus]) -> None:
        gateways = self._replicas.gateways()
        failed = failed_models(release, pools, gateways)
        unsettled = unsettled_pools(release, pools, self._replicas.all(), failed)
        if unsettled or self.progress.unsettled:
            self._settled_at = time.monotonic()
        # Gateways answer `triptych status`, so they must know that the pools have settled.
        informed = all(r.informed_at > self._settled_at for r in gateways)
        working = release.models.keys() - failed.keys()
        serving = any(r.ready and all(r.model(key).ready for key in working) for r in gateways)
        self.progress = ClusterProgress(
            unsettled=unsettled,
            gateways=sorted({r.status.address for r in gateways if r.ready}),
            serving=informed and serving,
            failed_models={release.models[key].config.name: why for key, why in failed.items()},
            all_failed=not working,
        )

    def _gateway_spec(self, release: Release, pools: list[PoolStatus]) -> ReplicaSpec:
        replicas = reporting(self._replicas.all())
        stores = [r.status.address for r in replicas if r.ready and r.role is Role.STORE]
        others = [r.status for r in replicas if not r.ready or r.role is Role.GATEWAY]
        cluster = ClusterStatus(pools=pools, replicas=others, changes=self._changes.latest)
        offers = {key: self._models[key].offer for key in release.models}
        gateway = GatewaySpec(
            config=release.config,
            models={k: m.for_gateways(release.config) if m else None for k, m in offers.items()},
            peers={r.status.address: r.pool for r in replicas if r.ready and r.role.runs_model},
            cluster=cluster.SerializeToString(),
        )
        return ReplicaSpec(stores, gateway)


def take_down(drain_seconds: float) -> bool:
    """Ends every replica of this namespace, gateways first. No supervisor may be running.

    Then it calls `forget_cluster`, and returns its result.
    """
    replicas = [NamedReplica(name, find_actor(name)) for name in replica_names()]
    gateways = [replica for replica in replicas if replica.role is Role.GATEWAY]
    if drain_seconds and gateways:  # Once they have drained, the others are idle.
        drained = [gateway.retire() for gateway in gateways]
        ray.wait(drained, num_returns=len(drained), timeout=drain_seconds + DRAIN_MARGIN_SECONDS)
    for replica in replicas:
        replica.end()
    return forget_cluster()
