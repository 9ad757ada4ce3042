"""Keeps a cluster's actors in line with its release, and tells them of each other.

It keeps nothing that it cannot find again, so it may be killed and replaced at any time.
"""

import contextlib
import logging
import threading
import time
from collections import Counter
from dataclasses import replace

import ray

from triptych.protos.v1.admin_pb2 import ClusterStatus, PoolStatus
from triptych.services.cluster.autoscaler import Autoscaler
from triptych.services.cluster.ray.actor import ReplicaSpec
from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.cluster.ray.pins import PinnedSizes
from triptych.services.cluster.ray.placement import pending_reason
from triptych.services.cluster.ray.replica_handle import ReplicaHandle, find_actor, replica_names
from triptych.services.cluster.ray.served_configs import ServedConfigs
from triptych.services.cluster.release import Release
from triptych.services.cluster.rollout import next_step
from triptych.services.config.schema import Config
from triptych.services.config.topology import AUTO, PoolState, Role, Size, State
from triptych.services.replica.launcher import UPDATING, ClusterProgress
from triptych.services.runtime.load import Load

log = logging.getLogger(__name__)

TICK_SECONDS, EAGER_TICK_SECONDS = 1.0, 0.2
REPLY_SECONDS = 0.2
DISCOVERY_SECONDS = 10  # How long a new supervisor waits to hear from the replicas that it finds.
PENDING_SECONDS = 2  # After this, a replica that has never answered may be unplaceable.
# A replica that is silent for this many times silence_seconds has frozen. Gateways have moved its
# work by then.
FROZEN_AFTER = 3
DRAIN_MARGIN_SECONDS = 10


class Supervisor:
    """The control loop. Its thread owns the replicas; others set `release` and read `progress`."""

    def __init__(self, release: Release, detached: bool) -> None:
        self.release, self._detached = release, detached
        self.progress = ClusterProgress(dict.fromkeys(release.config.pools, UPDATING))
        self._pins, self._served_configs = PinnedSizes(), ServedConfigs()
        self._autoscaler = Autoscaler()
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
            except Exception:
                if self._closing.is_set():
                    return
                log.exception("The supervisor could not act; the replicas go on as they are.")
                self._closing.wait(5)
            self._closing.wait(TICK_SECONDS if self.progress.settled else EAGER_TICK_SECONDS)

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
        config, pools = release.config, release.config.pools
        self._reap(config)
        pins = self._pins.read(pools)
        sizes, in_place = self._sizes(release, pins), config.upgrade == "in-place"
        views = [replica.view(release) for replica in self._replicas.values()]
        served = {view.model for view in views if view.role is Role.GATEWAY}
        earlier = self._served_configs.earlier(release, served, any(v.old_requests for v in views))
        encoders = {m: name for m, old in earlier.items() if (name := _encoder_pool(old, pins))}
        step = next_step(views, pools, sizes, release.compatibility_id, in_place, encoders)
        for name in step.retire:
            self._replicas[name].retire()
        for model in step.revive:
            old = replace(release, config=earlier[model], compatibility_id=model)
            self._start(old, encoders[model])
        for pool in step.start:
            self._start(release, pool)
        statuses = [self._pool_status(release, n, sizes[n], pins.get(n)) for n in pools]
        self._publish_progress(release, statuses)
        return self._gateway_spec(release, statuses, step.switch)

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

    def _sizes(self, release: Release, pins: dict[str, Size]) -> dict[str, int]:
        pools = release.config.pools
        staying = [r for r in self._replicas.values() if not r.retiring]
        ready = {name: [r.status for r in staying if r.pool == name and r.ready] for name in pools}
        counts = Counter((r.pool, r.is_current(release)) for r in staying)
        existing = {name: max(counts[name, True], counts[name, False]) for name in pools}
        return self._autoscaler.sizes(pools, pins, ready, existing, time.monotonic())

    def _pool_status(self, release: Release, name: str, size: int, pin: Size | None) -> PoolStatus:
        pool = release.config.pools[name]
        replicas = [r for r in self._replicas.values() if r.pool == name]
        current = [r for r in replicas if r.is_current(release) and not r.retiring]
        ready, leaving = sum(r.ready for r in current), len(replicas) - len(current)
        state = PoolState.READY if ready == size and not leaving else PoolState.UPDATING
        pending = [r.silent_seconds for r in current if r.status.state == State.PENDING]
        seconds, message = max(pending, default=0), ""
        if stuck := next((r for r in current if r.message), None):
            state, message = PoolState.FAILED if stuck.failed else PoolState.WAITING, stuck.message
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

    def _publish_progress(self, release: Release, pools: list[PoolStatus]) -> None:
        unsettled = {pool.name: pool for pool in pools if pool.state != PoolState.READY}
        gateways = [r for r in self._replicas.values() if r.role is Role.GATEWAY]
        for replica in self._replicas.values():
            behind = replica in gateways and replica.model != release.compatibility_id
            if behind or replica.switching or replica.pool not in release.config.pools:
                unsettled.setdefault(replica.pool, UPDATING)
        if unsettled or self.progress.unsettled:
            self._settled_at = time.monotonic()
        # Gateways answer `triptych status`, so they must know that the pools have settled.
        informed = all(r.informed_at > self._settled_at for r in gateways)
        serving = informed and any(r.ready and Load.of(r.status).ready for r in gateways)
        addresses = sorted({r.status.address for r in gateways if r.ready})
        self.progress = ClusterProgress(unsettled, addresses, serving)

    def _gateway_spec(self, release: Release, pools: list[PoolStatus], switch: bool) -> ReplicaSpec:
        replicas = self._replicas.values()
        stores = [r.status.address for r in replicas if r.ready and r.role is Role.STORE]
        peers = [r.status.address for r in replicas if r.ready and r.role.runs_model]
        others = [r.status for r in replicas if not r.ready or r.role is Role.GATEWAY]
        cluster = ClusterStatus(pools=pools, replicas=others).SerializeToString()
        config_json = release.config.model_dump_json()
        switch_to = release.compatibility_id if switch else ""
        model = switch_to, (release.weights.digest, release.weights.shapes), release.small_files
        return ReplicaSpec(stores, peers, cluster, config_json, release.code, *model)


def _encoder_pool(config: Config, pins: dict[str, Size]) -> str | None:
    """The name of an encoder pool that the operator has not set to zero, if there is one."""
    encoders = {name: pool for name, pool in config.pools.items() if pool.role is Role.ENCODER}
    return next((name for name, pool in encoders.items() if pins.get(name, pool.size) != 0), None)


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
