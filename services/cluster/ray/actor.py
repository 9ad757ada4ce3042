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
from triptych.runners.loading.checkpoint import WeightsSummary
from triptych.runners.loading.hub import HUB_VARIABLES, use_hub
from triptych.services.cluster.ray.cluster_store import ClusterStore
from triptych.services.cluster.ray.pins import PinnedSizes
from triptych.services.cluster.ray.ranks import RankActor
from triptych.services.cluster.release import code_digest
from triptych.services.config.schema import Config
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Pool, Role, State
from triptych.services.replica.replica import Replica
from triptych.services.runtime.directory import ClusterDirectory, WantedModel
from triptych.services.runtime.heap import freezing_gc
from triptych.services.runtime.logs import configure_logging
from triptych.services.runtime.measurements import Measurements

log = logging.getLogger(__name__)

RESTART_SECONDS = 15  # The pause after a failed start.
NOTICE_SECONDS = 1  # The time for gateways to learn that a replica is leaving.

# A WantedModel, with its settings as JSON.
ModelSpec = tuple[str, str, tuple[str, bytes], dict[str, str], dict[str, bytes]]


@dataclass(frozen=True)
class ReplicaSpec:
    """What the supervisor tells a replica. Only gateways get more than `stores` and `pool`.

    During an upgrade, replicas of an earlier release read it too, and cannot import this release's
    classes. So its fields have built-in types, it travels as a SimpleNamespace, and fields are
    only ever added.
    """

    stores: list[str]
    pool: tuple[str, str] | None = None  # The name and role of the pool that it is now in.
    peers: list[str] = field(default_factory=list)
    peer_pools: dict[str, str] = field(default_factory=dict)  # By address.
    cluster: bytes = b""  # A ClusterStatus with the pools, and the replicas that are not peers.
    config_json: str = ""
    code: str = ""  # The digest of the code that wrote `config_json` and `models`.
    # By key. None keeps the version that is served.
    models: dict[str, ModelSpec | None] = field(default_factory=dict)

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
    ) -> None:
        """`code` is the digest that this node's installation must have, if any."""
        use_hub(env)
        os.environ.update({name: env[name] for name in env.keys() - HUB_VARIABLES})
        self._code, self._has_other_code = code, code is not None and code != code_digest()
        self._directory = ClusterDirectory(cluster_store=ClusterStore())
        self._models_spec: object = None  # That of the directory's models.
        start_rank = partial(RankActor, ray.util.get_current_placement_group())
        self._host: str = ray.util.get_node_ip_address()
        self._replica = Replica(settings, name, pool, self._directory, True, self._host, start_rank)
        configure_logging(settings.log_format, self._replica.status().id)
        self._starting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._message = ""

    async def report(self, briefing: SimpleNamespace | None) -> tuple[bytes, str]:
        """Applies a ReplicaSpec. Returns a ReplicaStatus, and why it cannot start.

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

    async def measurements(self) -> Measurements:
        return self._replica.measurements()

    def _apply_spec(self, spec: SimpleNamespace) -> None:
        directory, cluster = self._directory, ClusterStatus.FromString(spec.cluster)
        directory.stores, directory.peers = spec.stores, spec.peers
        directory.pools, directory.others = list(cluster.pools), list(cluster.replicas)
        directory.changes = list(cluster.changes)
        # After a rollback, the supervisor is of a release whose specs lack these two.
        directory.peer_pools = getattr(spec, "peer_pools", {})
        if (pool := getattr(spec, "pool", None)) and pool[0] != self._replica.status().pool:
            self._replica.switch_role(pool[0], Role(pool[1]))
        # A later release's config may have unknown keys, and its supervisor replaces this replica.
        if getattr(spec, "config_json", "") and self._code in (None, spec.code):
            self._apply_config(spec)
        self._starting = self._starting or asyncio.create_task(self._start())

    def _apply_config(self, spec: SimpleNamespace) -> None:
        directory = self._directory
        if self._models_spec != (spec.config_json, spec.models):
            self._models_spec = spec.config_json, spec.models
            pools = Config.model_validate_json(spec.config_json).all_pools()
            directory.scale = partial(PinnedSizes().put, pools)
            wanted = {
                k: _wanted_model(k, *m) if m else directory.models.get(k)
                for k, m in spec.models.items()
            }
            directory.models = {key: model for key, model in wanted.items() if model}
        status, gateway = self._replica.status(), self._replica.gateway
        if gateway and directory.models and status.state == State.READY:
            gateway.models.follow(directory.models, status.node)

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
            if not isinstance(error, SetupError):
                log.error("The replica could not load.", exc_info=error)
            self._message = f"failed: {error if isinstance(error, SetupError) else repr(error)}"
            await asyncio.sleep(RESTART_SECONDS)
            os._exit(1)

    async def drain(self) -> None:
        """Returns once the actor is safe to kill. It may be called again."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        if self._replica.pool.role is not Role.GATEWAY:
            await asyncio.sleep(NOTICE_SECONDS)
        await self._replica.stop()


def _wanted_model(
    key: str,
    settings: str,
    compatibility_id: str,
    weights: tuple[str, bytes],
    small_files: dict[str, str],
    adapter_digests: dict[str, bytes],
) -> WantedModel:
    own = Settings.model_validate_json(settings)
    return WantedModel(
        own, compatibility_id, WeightsSummary(*weights), small_files, adapter_digests, not key
    )
