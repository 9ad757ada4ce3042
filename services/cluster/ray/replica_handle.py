"""Starts and polls the actor of a replica that runs this release's code."""

import contextlib
import secrets
import time
from dataclasses import replace
from typing import Any

import ray

from triptych.protos.v1.admin_pb2 import ModelStatus, ReplicaStatus
from triptych.services.cluster.ray.actor import ReplicaActor, ReplicaSpec
from triptych.services.cluster.ray.named_replica import PREFIX, NamedReplica
from triptych.services.cluster.ray.ranks import placement_options
from triptych.services.cluster.release import Release
from triptych.services.cluster.rollout import ReplicaView
from triptych.services.config.topology import PoolId, Role, State
from triptych.services.runtime.measurements import Measurements


class ReplicaHandle(NamedReplica):
    """One replica's actor, whose name and reports hold all that a new supervisor needs."""

    def __init__(self, name: str, actor: Any) -> None:
        super().__init__(name, actor)
        self._first_pool = self.pool
        self._has_reported = False  # The first report says whether the replica has switched pools.
        self.message = ""  # Why the replica waits or has failed, as of its last report.
        self.failed = False
        self.download = ""  # How far its download of weights is, if one is under way.
        self._deaths = 0  # How often its process has died while starting.
        # For a gateway: each model's compatibility id, as last reported. A restart keeps these.
        self._served: dict[str, str] = {}
        self._reset_status()

        self.call: Any = None  # The report that is under way.
        self._call_has_spec = False
        self._requested_at = 0.0
        self.informed_at = 0.0  # When the last spec that the replica has applied was sent.
        self.measurements: Measurements | None = None
        self._measuring: Any = None
        self.news: Any = None  # A gateway's call that ends when the supervisor should act.

    @classmethod
    def start(cls, release: Release, pool_id: PoolId, detached: bool) -> "ReplicaHandle":
        pool = release.pools[pool_id]
        revision = release.revisions[pool_id]
        model_id = release.models[pool_id.model].compatibility_id if pool.role.runs_model else ""
        name = f"{PREFIX}{pool_id}/{pool.role}/{revision}/{model_id}/{secrets.token_hex(3)}"
        options = {"name": name, "max_restarts": -1, "lifetime": "detached" if detached else None}
        # Ranks have no TLS, so under cluster_tls they talk over loopback.
        options |= placement_options(name, pool, detached, bool(release.config.cluster_tls))
        actor_class = ray.remote(ReplicaActor).options(**options)
        actor = actor_class.remote(
            settings=release.config.pool_settings(pool_id),
            pool_id=pool_id,
            pool=pool,
            code=release.code if detached else None,
            weights=release.models[pool_id.model].weights if pool.role is Role.ENCODER else None,
        )
        return cls(name, actor)

    def _reset_status(self) -> None:
        id_ = f"{self._first_pool}-{self.serial}"
        self.status = ReplicaStatus(
            id=id_, pool=str(self.pool), role=self.role, state=State.PENDING
        )

    @property
    def ready(self) -> bool:
        return self.status.state == State.READY and not self.retiring

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._requested_at if self.call else 0.0

    def is_current(self, release: Release) -> bool:
        if self.revision != release.revisions.get(self._first_pool):
            return False
        first = release.pools[self._first_pool]
        pool = release.pools.get(self.pool)
        return pool is first or bool(pool and pool.can_swap_with(first))

    @property
    def serves_all(self) -> bool:
        """Whether it is a gateway that has every model ready."""
        return bool(self.status.models) and all(model.ready for model in self.status.models)

    def model(self, key: str) -> ModelStatus:
        """What a gateway's last report says of a model."""
        return next((model for model in self.status.models if model.key == key), ModelStatus())

    def view(self, release: Release, model_key: str | None) -> ReplicaView:
        model_id = self.compatibility_id
        old_requests = False
        if self.role is Role.GATEWAY and model_key is not None:
            model_id = self._served.get(model_key, "")
            old_requests = bool(self.model(model_key).old_requests)
        return ReplicaView(
            name=self.name,
            pool=self.pool,
            role=self.role,
            current=self.is_current(release),
            model=model_id,
            ready=self.ready,
            retiring=self.retiring,
            old_requests=old_requests,
        )

    def switch_to(self, pool: PoolId, role: Role) -> None:
        """Moves the replica to another pool. Its next spec tells it so."""
        self.pool = pool
        self.role = role

    def request_report(self, spec: ReplicaSpec | None) -> None:
        if self.call is not None:
            return
        if spec and self._has_reported:
            spec = replace(spec, pool=(self.pool, self.role))
        self._requested_at = time.monotonic()
        self._call_has_spec = spec is not None
        self.call = self._actor.report.remote(spec)

    def request_measurements(self) -> None:
        """A later `read_report` puts the reply in `measurements`."""
        self._measuring = self._measuring or self._actor.measurements.remote()

    def read_report(self) -> None:
        """Takes in the reply to `request_report`, which must have come."""
        call = self.call
        self.call = None
        try:
            status, self.message, self.download = ray.get(call)
        except ray.exceptions.RayError:
            if self.status.state == State.STARTING:
                self._deaths += 1
            self._reset_status()
            return
        self.informed_at = self._requested_at
        self._note_status(ReplicaStatus.FromString(status))
        if self.role is Role.GATEWAY and self.news is None:
            self.news = self._actor.news.remote()
        if self._measuring and ray.wait([self._measuring], timeout=0)[0]:
            with contextlib.suppress(ray.exceptions.RayError):
                self.measurements = ray.get(self._measuring)
            self._measuring = None

    def _note_status(self, status: ReplicaStatus) -> None:
        self.status = status
        if not self._has_reported:
            self._has_reported = True
            self.switch_to(PoolId.parse(status.pool), Role(status.role))
        if status.models:
            self._served = {model.key: model.compatibility_id for model in status.models}
        if not self._call_has_spec:
            for model in status.models:
                model.message = ""  # It is about the version that an earlier supervisor wanted.
        if status.state == State.READY:
            self._deaths = 0
        elif self._deaths >= 2 and not self.message:
            self.message = "failed: its process keeps dying as it loads; memory may be short"
        self.failed = bool(self.message) and status.state != State.PENDING
        if status.state == State.DRAINING and not self.retiring:
            self.retire()  # An earlier supervisor began the drain.

    def has_drained(self) -> bool:
        is_idle = self.status.state not in (State.READY, State.DRAINING)
        return (self.retiring and is_idle) or super().has_drained()

    def restart(self) -> None:
        ray.kill(self._actor, no_restart=False)
        self._reset_status()
