"""The supervisor's hold on one replica's actor."""

import secrets
import time
from typing import Any

import ray

from triptych.protos.v1.admin_pb2 import ReplicaStatus
from triptych.services.cluster.ray.actor import ReplicaActor, ReplicaSpec
from triptych.services.cluster.ray.ranks import placement_options, remove_placement_group
from triptych.services.cluster.release import Release
from triptych.services.config.topology import Role, State
from triptych.services.runtime.keys import CLUSTER_TOKEN

PREFIX = "replica/"


class ReplicaHandle:
    """An actor's name says all that a new supervisor needs to take it over."""

    def __init__(self, name: str, actor: Any) -> None:
        self.name, self._actor = name, actor
        _, self.pool, role, self.revision, self.model, self._serial = name.split("/")
        self.role = Role(role)
        self.failure = ""
        self.call: Any = None  # The report that is under way.
        self.requested_at = self.retired = 0.0
        self._drained: Any = None
        self._deaths = 0  # While it was starting.
        self._reset_status()

    @classmethod
    def start(cls, release: Release, pool_name: str, token: str, detached: bool) -> "ReplicaHandle":
        pool = release.config.pools[pool_name]
        facts = (pool_name, pool.role, release.revision(pool_name), release.compatibility_id)
        name = PREFIX + "/".join((*facts, secrets.token_hex(3)))
        options = {"name": name, "max_restarts": -1, "lifetime": "detached" if detached else None}
        settings, environment = (
            release.config.settings_for(pool),
            release.environment_for(pool.role),
        )
        code = release.code if detached else None
        maker = ray.remote(ReplicaActor).options(
            **options, **placement_options(name, pool, detached)
        )
        return cls(
            name,
            maker.remote(settings, pool_name, pool, environment | {CLUSTER_TOKEN: token}, code),
        )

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

    def request_report(self, spec: ReplicaSpec | None) -> None:
        if self.call is None:
            self.call, self.requested_at = self._actor.report.remote(spec), time.monotonic()

    def read_report(self) -> None:
        """Call once the report has come."""
        call, self.call = self.call, None
        try:
            status, self.failure = ray.get(call)
        except ray.exceptions.RayError:
            self._deaths += self.status.state == State.STARTING
            self._reset_status()
            return
        self.status = ReplicaStatus.FromString(status)
        if self.status.state == State.READY:
            self._deaths = 0
        elif self._deaths >= 2 and not self.failure:
            self.failure = "failed: its process keeps dying as it loads; memory may be short"
        if self.role is Role.GATEWAY:
            self.model = self.status.compatibility_id or self.model
        if self.status.state == State.DRAINING and not self.retiring:
            self.retire()  # An earlier supervisor began this.

    def retire(self) -> Any:
        self._drained, self.retired = self._actor.drain.remote(), time.monotonic()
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
