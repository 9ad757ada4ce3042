"""Finds, starts, polls and ends the actors of replicas."""

import contextlib
import logging
import secrets
import time
from dataclasses import replace
from typing import Any

import ray

from triptych.protos.v1.admin_pb2 import ModelStatus, ReplicaStatus
from triptych.services.cluster.ray.actor import ReplicaActor, ReplicaSpec
from triptych.services.cluster.ray.pins import cluster_token
from triptych.services.cluster.ray.ranks import placement_options, remove_placement_group
from triptych.services.cluster.release import Release
from triptych.services.cluster.rollout import ReplicaView
from triptych.services.config.topology import TOP_LEVEL, Role, State, model_of
from triptych.services.runtime.keys import CLUSTER_TOKEN
from triptych.services.runtime.load import Load
from triptych.services.runtime.measurements import Measurements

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
        _, self._first_pool, role, self.revision, self.compatibility_id, self._serial = name.split(
            "/"
        )
        # A replica that has switched roles says so in its first report.
        self.pool, self.role, self._pool_is_known = self._first_pool, Role(role), False
        self.message = ""  # Why the replica waits or has failed, as of its last report.
        self.failed = False
        self.measurements: Measurements | None = None
        self._measuring: Any = None
        self._has_spec = False  # Whether `call` has one.
        self.call: Any = None  # The report that is under way.
        self.requested_at = self.retired_at = 0.0
        self.informed_at = 0.0  # When the last spec that the replica has applied was sent.
        self._drained: Any = None
        self._deaths = 0  # How often its process has died while starting.
        self._reset_status()

    @classmethod
    def start(cls, release: Release, pool_name: str, detached: bool) -> "ReplicaHandle":
        pool, model = release.pools[pool_name], release.models.get(model_of(pool_name))
        parts = (
            pool_name,
            pool.role,
            release.revisions[pool_name],
            model.compatibility_id if model else "",
        )
        name = PREFIX + "/".join((*parts, secrets.token_hex(3)))
        options = {"name": name, "max_restarts": -1, "lifetime": "detached" if detached else None}
        # Ranks have no TLS, so under cluster_tls they talk over loopback.
        options |= placement_options(name, pool, detached, bool(release.config.cluster_tls))
        settings, code = release.settings_for(pool_name), release.code if detached else None
        env = release.environment_for(pool.role) | {CLUSTER_TOKEN: cluster_token()}
        actor = ray.remote(ReplicaActor).options(**options)
        return cls(name, actor.remote(settings, pool_name, pool, env, code))

    def _reset_status(self) -> None:
        id_ = f"{self._first_pool}-{self._serial}"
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
        if self.revision != release.revisions.get(self._first_pool):
            return False
        pool, first = release.pools.get(self.pool), release.pools[self._first_pool]
        return pool is first or bool(pool and pool.can_swap_with(first))

    def model(self, key: str) -> ModelStatus:
        """What a gateway has said of a model. One of 0.1.0 has only the top level's."""
        if self.status.models or key != TOP_LEVEL:
            return next((m for m in self.status.models if m.key == key), ModelStatus())
        old_requests = Load.of(self.status).old_requests
        return ModelStatus(compatibility_id=self.compatibility_id, old_requests=old_requests)

    def view(self, release: Release, key: str | None) -> ReplicaView:
        """The replica as the rollout of one model sees it; or of the shared pools, with no key."""
        model = ModelStatus(compatibility_id=self.compatibility_id if key is not None else "")
        if self.role is Role.GATEWAY and key is not None:
            model = self.model(key)
        state = self.is_current(release), model.compatibility_id, self.ready, self.retiring
        return ReplicaView(self.name, self.pool, self.role, *state, bool(model.old_requests))

    def switch_to(self, pool: str, role: Role) -> None:
        """Moves it to another pool. It hears of that with its next spec."""
        self.pool, self.role = pool, role

    def request_report(self, spec: ReplicaSpec | None) -> None:
        if self.call is None:
            if spec and self._pool_is_known:
                spec = replace(spec, pool=(self.pool, self.role.value))
            self.requested_at, self._has_spec = time.monotonic(), spec is not None
            self.call = self._actor.report.remote(briefing=spec and spec.to_wire())

    def request_measurements(self) -> None:
        """They are in `measurements` after a later `read_report`. It must run this code."""
        self._measuring = self._measuring or self._actor.measurements.remote()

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
        if not self._pool_is_known:
            self.pool, self.role, self._pool_is_known = (
                self.status.pool,
                Role(self.status.role),
                True,
            )
        for model in () if self._has_spec else self.status.models:
            model.message = ""  # It is about the version that an earlier supervisor wanted.
        if self._measuring and ray.wait([self._measuring], timeout=0)[0]:
            measuring, self._measuring = self._measuring, None
            with contextlib.suppress(ray.exceptions.RayError):
                self.measurements = ray.get(measuring)
        if self.status.state == State.READY:
            self._deaths = 0
        elif self._deaths >= 2 and not self.message:
            self.message = "failed: its process keeps dying as it loads; memory may be short"
        self.failed = bool(self.message) and self.status.state != State.PENDING
        if self.role is Role.GATEWAY:
            self.compatibility_id = self.status.compatibility_id or self.compatibility_id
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
