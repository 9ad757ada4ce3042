"""The supervisor's record of the replicas' actors in its Ray namespace."""

import contextlib
import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import ray

from triptych.services.cluster.ray.actor import ReplicaSpec
from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.cluster.ray.head_secret import cluster_token
from triptych.services.cluster.ray.named_replica import (
    DRAIN_MARGIN_SECONDS,
    NamedReplica,
    find_actor,
    replica_names,
)
from triptych.services.cluster.ray.replica_handle import ReplicaHandle
from triptych.services.cluster.release import Release
from triptych.services.config.settings import ClusterSettings
from triptych.services.config.topology import PoolId, Role, State
from triptych.services.runtime.keys import CLUSTER_TOKEN

log = logging.getLogger(__name__)

REPLY_SECONDS = 0.2
# A replica that is silent for this many times silence_seconds has frozen. Gateways have moved its
# work by then.
FROZEN_AFTER = 3
# Ray's head has this key once a gateway has had every model ready. A new Ray cluster lacks it.
SERVED_ALL = "served-all-1"


def reporting(replicas: Iterable[NamedReplica]) -> list[ReplicaHandle]:
    """Returns the replicas that run this release's code. No others are asked for reports."""
    return [replica for replica in replicas if isinstance(replica, ReplicaHandle)]


class ReplicaSet:
    def __init__(self, detached: bool) -> None:
        self._detached = detached
        self._by_name: dict[str, NamedReplica] = {}
        self._ended: set[str] = set()  # Ray lists an actor for a moment after it is killed.
        self._has_served_all = False

    def all(self) -> list[NamedReplica]:
        return list(self._by_name.values())

    def gateways(self) -> list[ReplicaHandle]:
        """The gateways that report."""
        return [replica for replica in reporting(self.all()) if replica.role is Role.GATEWAY]

    def discover(self, code: str) -> None:
        """Adds the actors that other supervisors started, and drops those that have gone."""
        names = replica_names()
        self._ended &= names
        for name in names - self._by_name.keys() - self._ended:
            runs_this_code = NamedReplica(name, None).runs(code)
            kind = ReplicaHandle if runs_this_code else NamedReplica
            with contextlib.suppress(ValueError):
                self._by_name[name] = kind(name, find_actor(name))
        self._by_name = {name: r for name, r in self._by_name.items() if name in names}

    def start(self, release: Release, pool: PoolId) -> None:
        replica = ReplicaHandle.start(release, pool, self._detached)
        self._by_name[replica.name] = replica

    @cached_property
    def _token(self) -> str:
        return cluster_token()

    def _note_served_all(self) -> None:
        if self._has_served_all:
            return
        store = ClusterStore(Section.SUPERVISOR)
        gateways = [replica for replica in self.all() if replica.role is Role.GATEWAY]
        # Another release's gateway does not report, and was serving before this release came.
        if any(not isinstance(g, ReplicaHandle) or g.serves_all for g in gateways):
            store[SERVED_ALL] = b"1"
        self._has_served_all = SERVED_ALL in store

    def _spec_for(self, role: Role, gateway_spec: ReplicaSpec, release: Release) -> ReplicaSpec:
        return replace(
            gateway_spec,
            gateway=gateway_spec.gateway if role is Role.GATEWAY else None,
            environment=release.environment_for(role) | {CLUSTER_TOKEN: self._token},
            has_served_all=self._has_served_all,
        )

    def poll(self, gateway_spec: ReplicaSpec | None, release: Release) -> None:
        """Sends each replica its spec, and reads the reports that come in time."""
        self._note_served_all()
        calls = {}
        for replica in reporting(self.all()):
            spec = gateway_spec and self._spec_for(replica.role, gateway_spec, release)
            replica.request_report(spec)
            calls[replica.call] = replica
        if calls:
            answered, _ = ray.wait(list(calls), num_returns=len(calls), timeout=REPLY_SECONDS)
            for call in answered:
                calls[call].read_report()

    def take_news(self) -> bool:
        """Returns whether a gateway has asked for an early tick, since this was last called."""
        calls = {gateway.news: gateway for gateway in self.gateways() if gateway.news}
        ended = ray.wait(list(calls), num_returns=len(calls), timeout=0)[0] if calls else []
        for call in ended:
            calls[call].news = None
        return bool(ended)

    def reap(self, settings: ClusterSettings) -> None:
        """Ends the replicas that have drained, and restarts those that have frozen or stalled."""
        for replica in self.all():
            is_gateway = replica.role is Role.GATEWAY
            allowed = settings.gateway_stop_seconds if is_gateway else settings.drain_seconds
            overdue = time.monotonic() - allowed - DRAIN_MARGIN_SECONDS
            if replica.has_drained() or (replica.retiring and replica.retired_at < overdue):
                replica.end()
                self._ended.add(self._by_name.pop(replica.name).name)
        for replica in reporting(self.all()):
            is_silent = replica.silent_seconds > FROZEN_AFTER * settings.silence_seconds
            if (replica.ready and is_silent) or replica.status.state == State.STALLED:
                log.warning("%s has frozen or stalled; restarting it.", replica.status.id)
                replica.restart()
