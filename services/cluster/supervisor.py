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
from triptych.services.cluster.actor import Briefing
from triptych.services.cluster.member import PREFIX, Member
from triptych.services.cluster.pins import Pins
from triptych.services.cluster.placement import obstacle
from triptych.services.cluster.release import Release
from triptych.services.cluster.rollout import Seen, next_step
from triptych.services.cluster.shelf import Shelf
from triptych.services.config import Config
from triptych.services.launcher import Progress
from triptych.services.scaling import Autoscaler
from triptych.services.topology import AUTO, Role, Size, State

log = logging.getLogger(__name__)

TICK_SECONDS, EAGER_TICK_SECONDS = 1.0, 0.2
REPLY_SECONDS = 0.2
ROLL_CALL_SECONDS = 10  # How long a new supervisor waits to hear from the replicas that it finds.
PENDING_SECONDS = 2  # After this, a replica that has never answered may be unplaceable.
FROZEN_AFTER = 3  # Times silence_seconds. Gateways have moved its work by then.
DRAIN_MARGIN_SECONDS = 10


@dataclass(frozen=True)
class _Orders:
    for_workers: Briefing
    for_gateways: Briefing


class Supervisor:
    """Its thread owns the members. Others set `release` and read `progress`."""

    def __init__(self, release: Release, detached: bool) -> None:
        self.release, self._detached = release, detached
        self.progress = Progress(waiting=dict.fromkeys(release.config.pools, ""))
        self._pins = Pins(ray.get_runtime_context().namespace)
        self._autoscaler = Autoscaler()
        self._members: dict[str, Member] = {}
        self._ended: set[str] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Leaves the replicas running."""
        self._closing.set()
        self._thread.join(5)

    def _run(self) -> None:
        orders, roll_call_ends = None, time.monotonic() + ROLL_CALL_SECONDS
        while not self._closing.is_set():
            try:
                self._find_members()
                self._exchange(orders)
                unheard = any(m.status.state == State.PENDING for m in self._members.values())
                if orders or not unheard or time.monotonic() > roll_call_ends:
                    orders = self._decide(self.release)
            except Exception:
                if self._closing.is_set():
                    return
                log.exception("The supervisor could not act; the replicas go on as they are.")
                self._closing.wait(5)
            self._closing.wait(TICK_SECONDS if self.progress.settled else EAGER_TICK_SECONDS)

    def _find_members(self) -> None:
        names = {name for name in ray.util.list_named_actors() if name.startswith(PREFIX)}
        self._ended &= names
        for name in names - self._members.keys() - self._ended:
            with contextlib.suppress(ValueError):
                self._members[name] = Member(name, ray.get_actor(name))
        self._members = {name: m for name, m in self._members.items() if name in names}

    def _exchange(self, orders: _Orders | None) -> None:
        for member in self._members.values():
            is_gateway = member.role is Role.GATEWAY
            member.ask(
                (orders.for_gateways if is_gateway else orders.for_workers) if orders else None
            )
        calls = {member.call: member for member in self._members.values()}
        if calls:
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=REPLY_SECONDS)[0]:
                calls[call].hear()

    def _decide(self, release: Release) -> _Orders:
        config, pools = release.config, release.config.pools
        self._clear_away(config)
        pins = self._pins.read(pools)
        revisions = {name: release.revision(name) for name in pools}
        seen = [
            Seen(
                m.name,
                m.pool,
                m.role,
                m.revision == revisions.get(m.pool),
                m.model,
                m.ready,
                m.retiring,
                bool(m.status.gauges.get("old_requests")),
            )
            for m in self._members.values()
        ]
        sizes = self._sizes(release, pins, seen)
        step = next_step(seen, pools, sizes, release.compatibility_id, config.upgrade == "in-place")
        for name in step.retire:
            self._members[name].retire()
        for pool in step.start:
            member = Member.start(release, pool, self._pins.cluster_token(), self._detached)
            self._members[member.name] = member
        statuses = [self._describe(release, n, sizes[n], pins, revisions[n]) for n in pools]
        self._note_progress(release, statuses)
        return self._orders(release, statuses, step.switch)

    def _clear_away(self, config: Config) -> None:
        overdue = time.monotonic() - config.drain_seconds - DRAIN_MARGIN_SECONDS
        for member in list(self._members.values()):
            if member.has_drained() or (member.retiring and member.retired < overdue):
                member.end()
                self._ended.add(self._members.pop(member.name).name)
            elif member.status.state == State.STALLED or (
                member.ready and member.silent_seconds > FROZEN_AFTER * config.silence_seconds
            ):
                log.warning("%s has frozen or stalled; restarting it.", member.status.id)
                member.restart()

    def _sizes(self, release: Release, pins: dict[str, Size], seen: list[Seen]) -> dict[str, int]:
        ready: dict[str, list[ReplicaStatus]] = defaultdict(list)
        for member in self._members.values():
            if member.ready:
                ready[member.pool].append(member.status)
        counts = Counter((m.pool, m.current) for m in seen if not m.retiring)
        pools = release.config.pools
        existing = {name: max(counts[name, True], counts[name, False]) for name in pools}
        return self._autoscaler.sizes(pools, pins, ready, existing, time.monotonic())

    def _describe(
        self, release: Release, name: str, size: int, pins: dict[str, Size], revision: str
    ) -> PoolStatus:
        pool = release.config.pools[name]
        members = [m for m in self._members.values() if m.pool == name]
        current = [m for m in members if m.revision == revision and not m.retiring]
        message = next((m.failure for m in current if m.failure), None)
        pending = (m.silent_seconds for m in current if m.status.state == State.PENDING)
        if not message and (seconds := max(pending, default=0)) > PENDING_SECONDS:
            message = obstacle(pool, seconds)
        return PoolStatus(
            name=name,
            role=pool.role,
            device=pool.device,
            target=size,
            minimum=min(size, pool.minimum),
            ready=sum(m.ready for m in current),
            leaving=len(members) - len(current),
            autoscaling=pins.get(name, pool.size) == AUTO,
            message=message or "",
        )

    def _note_progress(self, release: Release, pools: list[PoolStatus]) -> None:
        waiting = {
            p.name: p.message for p in pools if p.ready != p.target or p.leaving or p.message
        }
        members = self._members.values()
        gateways = [m for m in members if m.role is Role.GATEWAY]
        for member in members:
            behind = member in gateways and member.model != release.compatibility_id
            if behind or member.pool not in release.config.pools:
                waiting.setdefault(member.pool, "")
        addresses = sorted({m.status.address for m in gateways if m.ready})
        serving = any(m.ready and m.status.gauges.get("ready") for m in gateways)
        self.progress = Progress(waiting, addresses, serving)

    def _orders(self, release: Release, pools: list[PoolStatus], switch: bool) -> _Orders:
        stores: list[str] = []
        peers: list[str] = []
        others = []
        for member in self._members.values():
            if member.role is Role.GATEWAY or not member.ready:
                others.append(member.status)
            else:
                (stores if member.role is Role.STORE else peers).append(member.status.address)
        config, common = release.config, Briefing(stores)
        gateway = next(pool for pool in config.pools.values() if pool.role is Role.GATEWAY)
        for_gateways = replace(
            common,
            peers=peers,
            pools=config.pools,
            cluster=ClusterStatus(pools=pools, replicas=others).SerializeToString(),
            model=(config.settings_for(gateway), release.compatibility_id) if switch else None,
        )
        return _Orders(common, for_gateways)


def take_down(drain_seconds: float) -> None:
    """Ends every replica of this namespace, gateways first. No supervisor may be running."""
    names = [name for name in ray.util.list_named_actors() if name.startswith(PREFIX)]
    members = [Member(name, ray.get_actor(name)) for name in names]
    gateways = [member for member in members if member.role is Role.GATEWAY]
    if drain_seconds and gateways:  # Once they have drained, the others are idle.
        drained = [gateway.retire() for gateway in gateways]
        ray.wait(drained, num_returns=len(drained), timeout=drain_seconds + DRAIN_MARGIN_SECONDS)
    for member in members:
        member.end()
    Pins(namespace := ray.get_runtime_context().namespace).clear()
    Shelf(namespace).clear()
