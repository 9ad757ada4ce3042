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
from triptych.runners.loading.checkpoint import WeightsSummary, small_file_digests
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
SWITCHING = "switching"  # A gauge, for the supervisor alone, of a gateway that is opening a model.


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
    weights: tuple[str, bytes] = ("", b"")  # That model's WeightsSummary.
    small_files: dict[str, str] = field(default_factory=dict)  # The digests of its other files.

    def to_wire(self) -> SimpleNamespace:
        # Replicas of 0.1.0 read `pools` and `model`. These values make them keep their model.
        return SimpleNamespace(**vars(self), pools={}, model=None)


class ReplicaActor:
    """Hosts one replica, and answers the supervisor's calls.

    While no supervisor calls, the replica serves with the peers that it last heard of. Ray makes
    the actor again, with the same arguments, whenever its process dies.
    """

    def __init__(
        self,
        settings: Settings,
        name: str,
        pool: Pool,
        env: dict[str, str],
        code: str | None,
        weights: tuple[str, bytes] | None,
    ) -> None:
        """`code` is the digest that this node's installation must have, if any. `weights` is a
        gateway's WeightsSummary."""
        os.environ.update(env)
        self._code, self._has_other_code = code, code is not None and code != code_digest()
        self._directory = ClusterDirectory(cluster_store=ClusterStore())
        self._directory.weights = WeightsSummary(*weights) if weights else None
        self._small_files: dict[str, str] = {}  # The digests of those that a gateway has read.
        start_rank = partial(RankActor, ray.util.get_current_placement_group())
        self._host: str = ray.util.get_node_ip_address()
        self._replica = Replica(settings, name, pool, self._directory, True, self._host, start_rank)
        configure_logging(settings.log_format, self._replica.status().id)
        self._starting: asyncio.Task[None] | None = None
        self._switching: asyncio.Task[None] | None = None
        self._switching_to: object = None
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
        if self._switching:
            status.gauges[SWITCHING] = 1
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
            self._apply_config(Config.model_validate_json(spec.config_json), spec)
        self._starting = self._starting or asyncio.create_task(self._start())

    def _apply_config(self, config: Config, spec: SimpleNamespace) -> None:
        self._directory.scale = partial(PinnedSizes().put, config.pools)
        settings = config.settings_for(self._replica.pool)
        wanted = spec.switch_to, settings.model, settings.served_model_name, spec.small_files
        if self._switching and self._message and wanted != self._switching_to:
            self._switching.cancel()  # It has failed, and is only waiting to try again.
            self._switching, self._message = None, ""
        if spec.switch_to and not self._starting:
            self._replica.settings = settings
            self._directory.weights = WeightsSummary(*spec.weights)
        elif spec.switch_to and not self._switching and self._is_behind(wanted):
            self._switching_to = wanted
            self._switching = asyncio.create_task(self._switch_model(settings, spec))

    def _is_behind(self, wanted: object) -> bool:
        status, own = self._replica.status(), self._replica.settings
        serving = status.compatibility_id, own.model, own.served_model_name, self._small_files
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
                    self._small_files = await asyncio.to_thread(small_file_digests, settings.model)
                    await self._replica.start(settings.host, settings.grpc_port)
                else:
                    await self._replica.start(self._host)
        except Exception as error:
            await self._fail(error)
            os._exit(1)

    async def _switch_model(self, settings: Settings, spec: SimpleNamespace) -> None:
        try:
            files = await asyncio.to_thread(small_file_digests, settings.model)
            if other := min(files.items() ^ spec.small_files.items(), default=None):
                path, node = f"{settings.model}/{other[0]}", self._replica.status().node
                raise SetupError(f"{path} on {node} is not as it was deployed")
            self._directory.weights = WeightsSummary(*spec.weights)
            await self._replica.switch_model(settings, spec.switch_to)
            self._small_files = files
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
