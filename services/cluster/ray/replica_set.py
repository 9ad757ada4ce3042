"""The supervisor's record of the replicas' actors in its Ray namespace."""

import contextlib
import logging
import time
from collections.abc import Iterable

import ray

from triptych.services.cluster.ray.actor import ReplicaSpec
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

log = logging.getLogger(__name__)

REPLY_SECONDS = 0.2
# A replica that is silent for this many times silence_seconds has frozen. Gateways have moved its
# work by then.
FROZEN_AFTER = 3


def reporting(replicas: Iterable[NamedReplica]) -> list[ReplicaHandle]:
    """Returns the replicas that run this release's code. No others are asked for reports."""
    return [replica for replica in replicas if isinstance(replica, ReplicaHandle)]


class ReplicaSet:
    def __init__(self, detached: bool) -> None:
        self._detached = detached
        self._by_name: dict[str, NamedReplica] = {}
        self._ended: set[str] = set()  # Ray lists an actor for a moment after it is killed.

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
            runs_this_code = NamedReplica(name, None).revision.startswith(code)
            kind = ReplicaHandle if runs_this_code else NamedReplica
            with contextlib.suppress(ValueError):
                self._by_name[name] = kind(name, find_actor(name))
        self._by_name = {name: r for name, r in self._by_name.items() if name in names}

    def start(self, release: Release, pool: PoolId) -> None:
        replica = ReplicaHandle.start(release, pool, self._detached)
        self._by_name[replica.name] = replica

    def poll(self, gateway_spec: ReplicaSpec | None) -> None:
        """Sends each replica its spec, and reads the reports that come in time."""
        worker_spec = gateway_spec and ReplicaSpec(gateway_spec.stores)
        calls = {}
        for replica in reporting(self.all()):
            replica.request_report(gateway_spec if replica.role is Role.GATEWAY else worker_spec)
            calls[replica.call] = replica
        if calls:
            answered, _ = ray.wait(list(calls), num_returns=len(calls), timeout=REPLY_SECONDS)
            for call in answered:
                calls[call].read_report()

    def reap(self, settings: ClusterSettings) -> None:
        """Ends the replicas that have drained, and restarts those that have frozen or stalled."""
        overdue = time.monotonic() - settings.drain_seconds - DRAIN_MARGIN_SECONDS
        for replica in self.all():
            if replica.has_drained() or (replica.retiring and replica.retired_at < overdue):
                replica.end()
                self._ended.add(self._by_name.pop(replica.name).name)
        for replica in reporting(self.all()):
            is_silent = replica.silent_seconds > FROZEN_AFTER * settings.silence_seconds
            if (replica.ready and is_silent) or replica.status.state == State.STALLED:
                log.warning("%s has frozen or stalled; restarting it.", replica.status.id)
                replica.restart()
