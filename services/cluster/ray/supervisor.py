"""Keeps a cluster's actors in line with its release, and tells them of each other.

It keeps nothing that it cannot find again, so it may be killed and replaced at any time.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Mapping

import ray

from triptych.protos.v1.admin_pb2 import ClusterStatus, PoolStatus
from triptych.services.cluster.autoscaler import Autoscaler
from triptych.services.cluster.ray.actor import ModelSpec, ReplicaSpec
from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.cluster.ray.model_control import ModelControl, existing_sizes
from triptych.services.cluster.ray.pins import PinnedSizes
from triptych.services.cluster.ray.progress import failed_models, pool_status, unsettled_pools
from triptych.services.cluster.ray.replica_handle import ReplicaHandle, find_actor, replica_names
from triptych.services.cluster.release import ModelRelease, Release
from triptych.services.cluster.rollout import next_step
from triptych.services.cluster.size_changes import SizeChanges
from triptych.services.config.schema import Config
from triptych.services.config.topology import Pool, Role, Size, State, model_of
from triptych.services.gateway.pipeline.adapter_store import free_other_models
from triptych.services.replica.launcher import UPDATING, ClusterProgress

log = logging.getLogger(__name__)

TICK_SECONDS, EAGER_TICK_SECONDS = 1.0, 0.2
REPLY_SECONDS = 0.2
DISCOVERY_SECONDS = 10  # How long a new supervisor waits to hear from the replicas that it finds.
# A replica that is silent for this many times silence_seconds has frozen. Gateways have moved its
# work by then.
FROZEN_AFTER = 3
DRAIN_MARGIN_SECONDS = 10


class Supervisor:
    """The control loop. Its thread owns the replicas; others set `release` and read `progress`."""

    def __init__(self, release: Release, detached: bool) -> None:
        self.release, self._detached = release, detached
        self.progress = ClusterProgress(dict.fromkeys(release.pools, UPDATING))
        self._pins, self._changes = PinnedSizes(), SizeChanges()
        self._autoscaler = Autoscaler()  # For the shared pools.
        self._models: dict[str, ModelControl] = {}
        self._adapter_owners: set[str] = set()  # The models whose adapters were last kept.
        self._replicas: dict[str, ReplicaHandle] = {}
        self._ended: set[str] = set()
        self._settled_at = 0.0  # When the last pool became ready.
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stops the control loop, and leaves the replicas running."""
        self._closing.set()
        self._thread.join(5)

    def _run(self) -> None:
        spec, discovery_ends = None, time.monotonic() + DISCOVERY_SECONDS
        while not self._closing.is_set():
            try:
                self._find_replicas()
                self._poll(spec)
                unheard = any(r.status.state == State.PENDING for r in self._replicas.values())
                if spec or not unheard or time.monotonic() > discovery_ends:
                    spec = self._reconcile(self.release)
                self._pause()
            except Exception:
                if self._closing.is_set():
                    return
                log.exception("The supervisor could not act; the replicas go on as they are.")
                self._closing.wait(5)

    def _pause(self) -> None:
        """Waits for the next tick, which comes early for a new pin."""
        for _ in range(round(TICK_SECONDS / EAGER_TICK_SECONDS)):
            is_closing = self._closing.wait(EAGER_TICK_SECONDS)
            if is_closing or not self.progress.settled or self._pins.have_changed():
                return

    def _find_replicas(self) -> None:
        names = replica_names()
        self._ended &= names
        for name in names - self._replicas.keys() - self._ended:
            with contextlib.suppress(ValueError):
                self._replicas[name] = ReplicaHandle(name, find_actor(name))
        self._replicas = {name: r for name, r in self._replicas.items() if name in names}

    def _poll(self, spec: ReplicaSpec | None) -> None:
        for replica in self._replicas.values():
            stores_only = spec and ReplicaSpec(spec.stores)
            replica.request_report(spec if replica.role is Role.GATEWAY else stores_only)
        calls = {replica.call: replica for replica in self._replicas.values()}
        if calls:
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=REPLY_SECONDS)[0]:
                calls[call].read_report()

    def _reconcile(self, release: Release) -> ReplicaSpec:
        """Starts and retires replicas, and returns what gateways should be told next."""
        self._reap(release.config)
        pins, sizes = self._pins.read(release.pools), dict[str, int]()
        running = {model_of(r.pool) for r in self._replicas.values() if r.role.runs_model}
        for key in self._models.keys() - release.models.keys() - running:
            self._models.pop(key).served_configs.forget()
        for key in (*release.models, *running - release.models.keys()):
            if key not in self._models:
                self._models[key] = ModelControl(key, self._changes, self._start)
            sizes |= self._models[key].reconcile(release, list(self._replicas.values()), pins)
        sizes |= self._reconcile_shared(release, pins)
        if self._adapter_owners != self._models.keys():
            free_other_models(ClusterStore(Section.GATEWAYS), self._models.keys())
            self._adapter_owners = set(self._models)

        replicas = self._replicas.values()
        pools = [pool_status(release, n, sizes[n], pins.get(n), replicas) for n in release.pools]
        for pool in pools:
            pool.changes.update(self._changes.counts[pool.name])
            if pool.autoscaling and Role(pool.role).runs_model:
                pool.message = pool.message or self._models[model_of(pool.name)].planner_failure
        self._publish_progress(release, pools)
        return self._gateway_spec(release, pools)

    def _reconcile_shared(self, release: Release, pins: Mapping[str, Size]) -> dict[str, int]:
        """Starts and retires gateways and stores, and returns their pools' sizes."""
        pools = release.config.shared_pools
        own = [replica for replica in self._replicas.values() if not replica.role.runs_model]
        existing = existing_sizes(release, pools, own)
        ready = {name: [r.status for r in own if r.pool == name and r.ready] for name in pools}
        sizes = self._autoscaler.sizes(pools, pins, ready, existing, time.monotonic())
        self._changes.note(sizes, existing, self._autoscaler.reasons)
        step = next_step([replica.view(release, None) for replica in own], pools, sizes, "", False)
        # A gateway needs a version of each model to serve. The last store outstays its users.
        has_models = all(self._models[key].offer for key in release.models)
        is_upgrading = any(
            r.role.runs_model and not r.is_current(release) for r in self._replicas.values()
        )
        for replica in (self._replicas[name] for name in step.retire):
            if replica.pool in pools or replica.role is Role.GATEWAY or not is_upgrading:
                replica.retire()
        for name in step.start:
            if has_models or pools[name].role is not Role.GATEWAY:
                self._start(release, name)
        return sizes

    def _start(self, release: Release, pool: str) -> None:
        replica = ReplicaHandle.start(release, pool, self._detached)
        self._replicas[replica.name] = replica

    def _reap(self, config: Config) -> None:
        overdue = time.monotonic() - config.drain_seconds - DRAIN_MARGIN_SECONDS
        for replica in list(self._replicas.values()):
            silent = replica.silent_seconds > FROZEN_AFTER * config.silence_seconds
            if replica.has_drained() or (replica.retiring and replica.retired_at < overdue):
                replica.end()
                self._ended.add(self._replicas.pop(replica.name).name)
            elif (replica.ready and silent) or replica.status.state == State.STALLED:
                log.warning("%s has frozen or stalled; restarting it.", replica.status.id)
                replica.restart()

    def _publish_progress(self, release: Release, pools: list[PoolStatus]) -> None:
        gateways = [r for r in self._replicas.values() if r.role is Role.GATEWAY]
        failed = failed_models(release, pools, gateways)
        unsettled = unsettled_pools(release, pools, self._replicas.values(), failed)
        if unsettled or self.progress.unsettled:
            self._settled_at = time.monotonic()
        # Gateways answer `triptych status`, so they must know that the pools have settled.
        informed = all(r.informed_at > self._settled_at for r in gateways)
        working = release.models.keys() - failed.keys()
        serving = any(r.ready and all(r.model(key).ready for key in working) for r in gateways)
        addresses = sorted({r.status.address for r in gateways if r.ready})
        causes = {release.models[key].config.name: cause for key, cause in failed.items()}
        self.progress = ClusterProgress(
            unsettled, addresses, informed and serving, causes, not working
        )

    def _gateway_spec(self, release: Release, pools: list[PoolStatus]) -> ReplicaSpec:
        replicas = self._replicas.values()
        stores = [r.status.address for r in replicas if r.ready and r.role is Role.STORE]
        peers = {r.status.address: r.pool for r in replicas if r.ready and r.role.runs_model}
        others = [r.status for r in replicas if not r.ready or r.role is Role.GATEWAY]
        cluster = ClusterStatus(pools=pools, replicas=others, changes=self._changes.latest)
        return ReplicaSpec(
            stores,
            peers=list(peers),
            peer_pools=peers,
            cluster=cluster.SerializeToString(),
            config_json=release.config.model_dump_json(),
            code=release.code,
            models={key: _model_spec(self._models[key].offer) for key in release.models},
        )


def _model_spec(model: ModelRelease | None) -> ModelSpec | None:
    if not model:
        return None
    settings = model.config.settings_for(Pool(role=Role.GATEWAY)).model_dump_json()
    weights = model.weights.digest, model.weights.shapes
    return settings, model.compatibility_id, weights, model.small_files, model.adapter_digests


def take_down(drain_seconds: float) -> None:
    """Ends every replica of this namespace, gateways first. No supervisor may be running."""
    replicas = [ReplicaHandle(name, find_actor(name)) for name in replica_names()]
    gateways = [replica for replica in replicas if replica.role is Role.GATEWAY]
    if drain_seconds and gateways:  # Once they have drained, the others are idle.
        drained = [gateway.retire() for gateway in gateways]
        ray.wait(drained, num_returns=len(drained), timeout=drain_seconds + DRAIN_MARGIN_SECONDS)
    for replica in replicas:
        replica.end()
    PinnedSizes().clear()
    for section in (Section.GATEWAYS, Section.SUPERVISOR):
        ClusterStore(section).clear()
