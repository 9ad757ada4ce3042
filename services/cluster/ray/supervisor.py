"""Keeps a cluster's actors in line with its release, and tells them of each other.

It keeps nothing that it cannot find again, so it may be killed and replaced at any time.
"""

import contextlib
import logging
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import ray

from triptych.protos.v1.admin_pb2 import ClusterStatus, PoolStatus, ReplicaStatus
from triptych.services.cluster.autoscaler import Autoscaler
from triptych.services.cluster.ray.actor import ReplicaSpec
from triptych.services.cluster.ray.cluster_store import ClusterStore
from triptych.services.cluster.ray.pins import PinnedSizes
from triptych.services.cluster.ray.placement import pending_reason
from triptych.services.cluster.ray.replica_handle import PREFIX, ReplicaHandle
from triptych.services.cluster.release import Release
from triptych.services.cluster.rollout import ReplicaView, next_step
from triptych.services.config.schema import Config
from triptych.services.config.topology import AUTO, Role, Size, State
from triptych.services.replica.launcher import ClusterProgress
from triptych.services.runtime.load import Load

log = logging.getLogger(__name__)

TICK_SECONDS, EAGER_TICK_SECONDS = 1.0, 0.2
REPLY_SECONDS = 0.2
DISCOVERY_SECONDS = 10  # How long a new supervisor waits to hear from the replicas that it finds.
PENDING_SECONDS = 2  # After this, a replica that has never answered may be unplaceable.
FROZEN_AFTER = 3  # Times silence_seconds. Gateways have moved its work by then.
DRAIN_MARGIN_SECONDS = 10


@dataclass(frozen=True)
class _ReplicaSpecs:
    for_workers: ReplicaSpec
    for_gateways: ReplicaSpec


class Supervisor:
    """Its thread owns the members. Others set `release` and read `progress`."""

    def __init__(self, release: Release, detached: bool) -> None:
        self.release, self._detached = release, detached
        self.progress = ClusterProgress(waiting=dict.fromkeys(release.config.pools, ""))
        self._pins = PinnedSizes(ray.get_runtime_context().namespace)
        self._autoscaler = Autoscaler()
        self._replicas: dict[str, ReplicaHandle] = {}
        self._ended: set[str] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Leaves the replicas running."""
        self._closing.set()
        self._thread.join(5)

    def _run(self) -> None:
        specs, roll_call_ends = None, time.monotonic() + DISCOVERY_SECONDS
        while not self._closing.is_set():
            try:
                self._find_replicas()
                self._exchange(specs)
                unheard = any(m.status.state == State.PENDING for m in self._replicas.values())
                if specs or not unheard or time.monotonic() > roll_call_ends:
                    specs = self._decide(self.release)
            except Exception:
                if self._closing.is_set():
                    return
                log.exception("The supervisor could not act; the replicas go on as they are.")
                self._closing.wait(5)
            self._closing.wait(TICK_SECONDS if self.progress.settled else EAGER_TICK_SECONDS)

    def _find_replicas(self) -> None:
        names = {name for name in ray.util.list_named_actors() if name.startswith(PREFIX)}
        self._ended &= names
        for name in names - self._replicas.keys() - self._ended:
            with contextlib.suppress(ValueError):
                self._replicas[name] = ReplicaHandle(name, ray.get_actor(name))
        self._replicas = {name: m for name, m in self._replicas.items() if name in names}

    def _exchange(self, specs: _ReplicaSpecs | None) -> None:
        for replica in self._replicas.values():
            is_gateway = replica.role is Role.GATEWAY
            replica.request_report(
                (specs.for_gateways if is_gateway else specs.for_workers) if specs else None
            )
        calls = {replica.call: replica for replica in self._replicas.values()}
        if calls:
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=REPLY_SECONDS)[0]:
                calls[call].read_report()

    def _decide(self, release: Release) -> _ReplicaSpecs:
        config, pools = release.config, release.config.pools
        self._reap(config)
        pins = self._pins.read(pools)
        revisions = {name: release.revision(name) for name in pools}
        seen = [
            ReplicaView(
                m.name,
                m.pool,
                m.role,
                m.revision == revisions.get(m.pool),
                m.model,
                m.ready,
                m.retiring,
                bool(Load.of(m.status).old_requests),
            )
            for m in self._replicas.values()
        ]
        sizes = self._sizes(release, pins, seen)
        step = next_step(seen, pools, sizes, release.compatibility_id, config.upgrade == "in-place")
        for name in step.retire:
            self._replicas[name].retire()
        for pool in step.start:
            replica = ReplicaHandle.start(release, pool, self._pins.cluster_token(), self._detached)
            self._replicas[replica.name] = replica
        statuses = [self._describe(release, n, sizes[n], pins, revisions[n]) for n in pools]
        self._note_progress(release, statuses)
        return self._replica_specs(release, statuses, step.switch)

    def _reap(self, config: Config) -> None:
        overdue = time.monotonic() - config.drain_seconds - DRAIN_MARGIN_SECONDS
        for replica in list(self._replicas.values()):
            if replica.has_drained() or (replica.retiring and replica.retired < overdue):
                replica.end()
                self._ended.add(self._replicas.pop(replica.name).name)
            elif replica.status.state == State.STALLED or (
                replica.ready and replica.silent_seconds > FROZEN_AFTER * config.silence_seconds
            ):
                log.warning("%s has frozen or stalled; restarting it.", replica.status.id)
                replica.restart()

    def _sizes(
        self, release: Release, pins: dict[str, Size], seen: list[ReplicaView]
    ) -> dict[str, int]:
        ready: dict[str, list[ReplicaStatus]] = defaultdict(list)
        for replica in self._replicas.values():
            if replica.ready:
                ready[replica.pool].append(replica.status)
        counts = Counter((m.pool, m.current) for m in seen if not m.retiring)
        pools = release.config.pools
        existing = {name: max(counts[name, True], counts[name, False]) for name in pools}
        return self._autoscaler.sizes(pools, pins, ready, existing, time.monotonic())

    def _describe(
        self, release: Release, name: str, size: int, pins: dict[str, Size], revision: str
    ) -> PoolStatus:
        pool = release.config.pools[name]
        replicas = [m for m in self._replicas.values() if m.pool == name]
        current = [m for m in replicas if m.revision == revision and not m.retiring]
        message = next((m.failure for m in current if m.failure), None)
        pending = (m.silent_seconds for m in current if m.status.state == State.PENDING)
        if not message and (seconds := max(pending, default=0)) > PENDING_SECONDS:
            message = pending_reason(pool, seconds)
        return PoolStatus(
            name=name,
            role=pool.role,
            device=pool.device,
            target=size,
            minimum=min(size, pool.minimum),
            ready=sum(m.ready for m in current),
            leaving=len(replicas) - len(current),
            autoscaling=pins.get(name, pool.size) == AUTO,
            message=message or "",
        )

    def _note_progress(self, release: Release, pools: list[PoolStatus]) -> None:
        waiting = {
            p.name: p.message for p in pools if p.ready != p.target or p.leaving or p.message
        }
        replicas = self._replicas.values()
        gateways = [m for m in replicas if m.role is Role.GATEWAY]
        for replica in replicas:
            behind = replica in gateways and replica.model != release.compatibility_id
            if behind or replica.pool not in release.config.pools:
                waiting.setdefault(replica.pool, "")
        addresses = sorted({m.status.address for m in gateways if m.ready})
        serving = any(m.ready and Load.of(m.status).ready for m in gateways)
        self.progress = ClusterProgress(waiting, addresses, serving)

    def _replica_specs(
        self, release: Release, pools: list[PoolStatus], switch: bool
    ) -> _ReplicaSpecs:
        stores: list[str] = []
        peers: list[str] = []
        others = []
        for replica in self._replicas.values():
            if replica.role is Role.GATEWAY or not replica.ready:
                others.append(replica.status)
            else:
                (stores if replica.role is Role.STORE else peers).append(replica.status.address)
        config, common = release.config, ReplicaSpec(stores)
        gateway = next(pool for pool in config.pools.values() if pool.role is Role.GATEWAY)
        for_gateways = replace(
            common,
            peers=peers,
            pools=config.pools,
            cluster=ClusterStatus(pools=pools, replicas=others).SerializeToString(),
            model=(config.settings_for(gateway), release.compatibility_id) if switch else None,
        )
        return _ReplicaSpecs(common, for_gateways)


def take_down(drain_seconds: float) -> None:
    """Ends every replica of this namespace, gateways first. No supervisor may be running."""
    names = [name for name in ray.util.list_named_actors() if name.startswith(PREFIX)]
    replicas = [ReplicaHandle(name, ray.get_actor(name)) for name in names]
    gateways = [replica for replica in replicas if replica.role is Role.GATEWAY]
    if drain_seconds and gateways:  # Once they have drained, the others are idle.
        drained = [gateway.retire() for gateway in gateways]
        ray.wait(drained, num_returns=len(drained), timeout=drain_seconds + DRAIN_MARGIN_SECONDS)
    for replica in replicas:
        replica.end()
    PinnedSizes(namespace := ray.get_runtime_context().namespace).clear()
    ClusterStore(namespace).clear()
