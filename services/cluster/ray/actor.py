"""A replica as a Ray actor. Requests never pass through Ray."""

import asyncio
import logging
import os
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import ray

from triptych.protos.v1.admin_pb2 import ClusterStatus
from triptych.runners.interface.errors import SetupError
from triptych.services.cluster.ray.cluster_store import ClusterStore
from triptych.services.cluster.ray.pins import PinnedSizes
from triptych.services.cluster.ray.ranks import RankActor
from triptych.services.cluster.release import code_digest
from triptych.services.config.schema import Config
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Pool, Role, State
from triptych.services.replica.replica import Replica
from triptych.services.runtime.directory import ClusterDirectory
from triptych.services.runtime.heap import freezing_gc
from triptych.services.runtime.logs import configure_logging

log = logging.getLogger(__name__)

RESTART_SECONDS = 15  # The pause after a failed start.
NOTICE_SECONDS = 1  # The time for gateways to learn that a replica is leaving.


@dataclass(frozen=True)
class ReplicaSpec:
    """What the supervisor tells a replica. Only gateways get more than `stores`.

    During an upgrade, replicas of an earlier release read it too, and cannot import this release's
    classes. So its fields have built-in types, it travels as a SimpleNamespace, and fields are
    only ever added.
    """

    stores: list[str]
    peers: list[str] = field(default_factory=list)
    cluster: bytes = b""  # A ClusterStatus with the pools, and the replicas that are not peers.
    config_json: str = ""
    code: str = ""  # The digest of the code that wrote `config_json`.
    switch_to: str = ""  # The config's compatibility id, once gateways may serve its model.

    def to_wire(self) -> SimpleNamespace:
        # Replicas of 0.1.0 read `pools` and `model`. These values make them keep their model.
        return SimpleNamespace(**vars(self), pools={}, model=None)


class ReplicaActor:
    """Hosts one replica, and answers the supervisor's calls.

    While no supervisor calls, the replica serves with the peers that it last heard of. Ray makes
    the actor again, with the same arguments, whenever its process dies.
    """

    def __init__(
        self, settings: Settings, name: str, pool: Pool, env: dict[str, str], code: str | None
    ) -> None:
        """`code` is the digest that this node's installation must have, if any."""
        os.environ.update(env)
        self._code, self._has_other_code = code, code is not None and code != code_digest()
        self._directory = ClusterDirectory(cluster_store=ClusterStore())
        start_rank = partial(RankActor, ray.util.get_current_placement_group())
        self._host: str = ray.util.get_node_ip_address()
        self._replica = Replica(settings, name, pool, self._directory, True, self._host, start_rank)
        configure_logging(settings.log_format, self._replica.status().id)
        self._starting: asyncio.Task[None] | None = None
        self._switching: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._message = ""

    async def report(self, briefing: SimpleNamespace | None) -> tuple[bytes, str]:
        """Applies a ReplicaSpec. Returns a ReplicaStatus, and why it cannot start or switch models.

        Supervisors of later releases call this too, and by keyword. So the parameter keeps the
        name that it has in 0.1.0, and the reply stays a pair.
        """
        if briefing:
            self._apply_spec(briefing)
        status = self._replica.status()
        if self._stopping:
            status.state = State.DRAINING
        elif self._message and status.state == State.STARTING:
            status.state = State.PENDING if self._has_other_code else State.FAILED
        return status.SerializeToString(), self._message

    def _apply_spec(self, spec: SimpleNamespace) -> None:
        directory, cluster = self._directory, ClusterStatus.FromString(spec.cluster)
        directory.stores, directory.peers = spec.stores, spec.peers
        directory.pools, directory.others = list(cluster.pools), list(cluster.replicas)
        # A later release's config may have unknown keys, and its supervisor replaces this replica.
        if spec.config_json and self._code in (None, spec.code):
            self._apply_config(Config.model_validate_json(spec.config_json), spec.switch_to)
        self._starting = self._starting or asyncio.create_task(self._start())

    def _apply_config(self, config: Config, switch_to: str) -> None:
        self._directory.scale = partial(PinnedSizes().put, config.pools)
        settings = config.settings_for(self._replica.pool)
        if switch_to and not self._starting:
            self._replica.settings = settings
        elif switch_to and not self._switching and self._is_behind(settings, switch_to):
            self._switching = asyncio.create_task(self._switch_model(settings, switch_to))

    def _is_behind(self, settings: Settings, compatibility_id: str) -> bool:
        status = self._replica.status()
        serving = status.compatibility_id, self._replica.settings.served_model_name
        wanted = compatibility_id, settings.served_model_name
        return status.state == State.READY and serving != wanted

    async def _start(self) -> None:
        settings = self._replica.settings
        if self._has_other_code:
            self._message = f"waits for {self._replica.status().node} to get the same Triptych"
            await asyncio.sleep(RESTART_SECONDS)
            os._exit(1)
        try:
            with freezing_gc():
                if self._replica.pool.role is Role.GATEWAY:
                    await self._replica.start(settings.host, settings.grpc_port)
                else:
                    await self._replica.start(self._host)
        except Exception as error:
            await self._fail(error)
            os._exit(1)

    async def _switch_model(self, settings: Settings, compatibility_id: str) -> None:
        try:
            await self._replica.switch_model(settings, compatibility_id)
        except Exception as error:
            await self._fail(error)
        self._switching, self._message = None, ""

    async def _fail(self, error: Exception) -> None:
        if not isinstance(error, SetupError):
            log.error("The replica could not load.", exc_info=error)
        self._message = f"failed: {error if isinstance(error, SetupError) else repr(error)}"
        await asyncio.sleep(RESTART_SECONDS)

    async def drain(self) -> None:
        """Returns once the actor is safe to kill. It may be called again."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        if self._replica.pool.role is not Role.GATEWAY:
            await asyncio.sleep(NOTICE_SECONDS)
        await self._replica.stop()
