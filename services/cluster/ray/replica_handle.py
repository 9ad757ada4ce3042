"""Finds, starts, polls and ends the actors of replicas."""

import logging
import secrets
import time
from typing import Any

import ray

from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.services.cluster.ray.actor import SWITCHING, ReplicaActor, ReplicaSpec
from triptych.services.cluster.ray.pins import cluster_token
from triptych.services.cluster.ray.ranks import placement_options, remove_placement_group
from triptych.services.cluster.release import Release
from triptych.services.cluster.rollout import ReplicaView
from triptych.services.config.topology import Role, State
from triptych.services.runtime.keys import CLUSTER_TOKEN
from triptych.services.runtime.load import Load

PREFIX = "replica/"


def replica_names() -> set[str]:
    """The names of the replicas' actors in this Ray namespace."""
    return {name for name in ray.util.list_named_actors() if name.startswith(PREFIX)}


def find_actor(name: str) -> Any:
    """Returns a named actor, whichever release started it. Raises ValueError if there is none.

    Pass its methods only keyword arguments. If its class has moved since that release, Ray gives a
    handle that refuses positional ones, and logs a traceback, which this silences.
    """
    logging.getLogger("ray._private.function_manager").setLevel(logging.CRITICAL)
    return ray.get_actor(name)


class ReplicaHandle:
    """One replica's actor, whose name holds all that a new supervisor needs to take it over."""

    def __init__(self, name: str, actor: Any) -> None:
        self.name, self._actor = name, actor
        _, self.pool, role, self.revision, self.model, self._serial = name.split("/")
        self.role = Role(role)
        self.message = ""  # Why the replica waits or has failed, as of its last report.
        self.failed = False
        self.switching = False  # Whether a gateway is opening the model that it should serve.
        self._has_spec = False  # Whether `call` has one.
        self.call: Any = None  # The report that is under way.
        self.requested_at = self.retired_at = 0.0
        self.informed_at = 0.0  # When the last spec that the replica has applied was sent.
        self._drained: Any = None
        self._deaths = 0  # How often its process has died while starting.
        self._reset_status()

    @classmethod
    def start(cls, release: Release, pool_name: str, detached: bool) -> "ReplicaHandle":
        pool = release.config.pools[pool_name]
        parts = (pool_name, pool.role, release.revisions[pool_name], release.compatibility_id)
        name = PREFIX + "/".join((*parts, secrets.token_hex(3)))
        options = {"name": name, "max_restarts": -1, "lifetime": "detached" if detached else None}
        # Ranks have no TLS, so under cluster_tls they talk over loopback.
        options |= placement_options(name, pool, detached, bool(release.config.cluster_tls))
        settings, code = release.config.settings_for(pool), release.code if detached else None
        env = release.environment_for(pool.role) | {CLUSTER_TOKEN: cluster_token()}
        actor = ray.remote(ReplicaActor).options(**options)
        weights = tuple(release.weights) if pool.role is Role.GATEWAY else None
        return cls(name, actor.remote(settings, pool_name, pool, env, code, weights))

    def _reset_status(self) -> None:
        id_ = f"{self.pool}-{self._serial}"
        self.status = ReplicaStatus(id=id_, pool=self.pool, role=self.role, state=State.PENDING)

    @property
    def retiring(self) -> bool:
        return self._drained is not None

    @property
    def ready(self) -> bool:
        return self.status.state == State.READY and not self.retiring

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self.requested_at if self.call else 0.0

    def is_current(self, release: Release) -> bool:
        return self.revision == release.revisions.get(self.pool)

    def view(self, release: Release) -> ReplicaView:
        state = self.is_current(release), self.model, self.ready, self.retiring
        old_requests = bool(Load.of(self.status).old_requests)
        return ReplicaView(self.name, self.pool, self.role, *state, old_requests)

    def request_report(self, spec: ReplicaSpec | None) -> None:
        if self.call is None:
            self.requested_at, self._has_spec = time.monotonic(), spec is not None
            self.call = self._actor.report.remote(briefing=spec and spec.to_wire())

    def read_report(self) -> None:
        """Takes in the reply to `request_report`, which must have come."""
        call, self.call = self.call, None
        try:
            status, self.message = ray.get(call)
        except ray.exceptions.RayError:
            self._deaths += self.status.state == State.STARTING
            self._reset_status()
            return
        self.status, self.informed_at = ReplicaStatus.FromString(status), self.requested_at
        self.switching = bool(self.status.gauges.pop(SWITCHING, 0))
        if self.switching and not self._has_spec:
            self.message = ""  # It is about the model that an earlier supervisor wanted.
        if self.status.state == State.READY:
            self._deaths = 0
        elif self._deaths >= 2 and not self.message:
            self.message = "failed: its process keeps dying as it loads; memory may be short"
        self.failed = bool(self.message) and self.status.state != State.PENDING
        if self.role is Role.GATEWAY:
            self.model = self.status.compatibility_id or self.model
        if self.status.state == State.DRAINING and not self.retiring:
            self.retire()  # An earlier supervisor began the drain.

    def retire(self) -> Any:
        self._drained, self.retired_at = self._actor.drain.remote(), time.monotonic()
        return self._drained

    def has_drained(self) -> bool:
        idle = self.status.state not in (State.READY, State.DRAINING)
        return self.retiring and (idle or bool(ray.wait([self._drained], timeout=0)[0]))

    def restart(self) -> None:
        ray.kill(self._actor, no_restart=False)
        self._reset_status()

    def end(self) -> None:
        ray.kill(self._actor)
        remove_placement_group(self.name)
