"""A replica as a Ray actor. Requests never pass through Ray."""

import asyncio
import logging
import os
from dataclasses import dataclass, field
from functools import partial

import ray

from triptych.protos.v1.admin_pb2 import ClusterStatus
from triptych.runners.interface.errors import SetupError
from triptych.services.cluster.ray.cluster_store import ClusterStore
from triptych.services.cluster.ray.pins import PinnedSizes
from triptych.services.cluster.ray.ranks import RankActor
from triptych.services.cluster.release import code_digest
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Pool, Role, State
from triptych.services.replica.replica import Replica
from triptych.services.runtime.directory import ClusterDirectory
from triptych.services.runtime.heap import freezing_gc
from triptych.services.runtime.logs import configure_logging

log = logging.getLogger(__name__)

RESTART_SECONDS = 15  # After a failed start.
NOTICE_SECONDS = 1  # For gateways to learn that a replica is leaving.


@dataclass(frozen=True)
class ReplicaSpec:
    """What the supervisor tells a replica. Only gateways get more than `stores`.

    During an upgrade, replicas of the release before read this too, so only add to it.
    """

    stores: list[str]
    peers: list[str] = field(default_factory=list)
    pools: dict[str, Pool] = field(default_factory=dict)
    cluster: bytes = b""  # A ClusterStatus with the pools, and the replicas that are not peers.
    # The model to serve and its compatibility id; or None, to keep the present one.
    model: tuple[Settings, str] | None = None


class ReplicaActor:
    """It only answers. While no supervisor calls, it serves with the peers that it last heard of.

    Ray makes it again, with the same arguments, whenever its process dies.
    """

    def __init__(
        self,
        settings: Settings,
        name: str,
        pool: Pool,
        environment: dict[str, str],
        code: str | None,
    ) -> None:
        """`code` is the digest that this node's installation must have, if any."""
        os.environ.update(environment)
        self._has_other_code = code is not None and code != code_digest()
        self._directory = ClusterDirectory(
            cluster_store=ClusterStore(ray.get_runtime_context().namespace)
        )
        start_rank = partial(RankActor, ray.util.get_current_placement_group())
        self._host: str = ray.util.get_node_ip_address()
        self._replica = Replica(settings, name, pool, self._directory, True, self._host, start_rank)
        configure_logging(settings.log_format, self._replica.status().id)
        self._pins = PinnedSizes(ray.get_runtime_context().namespace)
        self._starting: asyncio.Task[None] | None = None
        self._adopting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._failure = ""

    async def report(self, spec: ReplicaSpec | None) -> tuple[bytes, str]:
        """Returns its status, and why it failed to start or to take on a new model."""
        if spec:
            self._apply_spec(spec)
        status = self._replica.status()
        if self._stopping:
            status.state = State.DRAINING
        elif self._failure and status.state == State.STARTING:
            status.state = State.FAILED
        return status.SerializeToString(), self._failure

    def _apply_spec(self, spec: ReplicaSpec) -> None:
        directory, cluster = self._directory, ClusterStatus.FromString(spec.cluster)
        directory.stores, directory.peers = spec.stores, spec.peers
        directory.pools, directory.others = list(cluster.pools), list(cluster.replicas)
        directory.scale = partial(self._pins.put, spec.pools)
        if not self._starting:
            if spec.model:
                self._replica.settings = spec.model[0]
            self._starting = asyncio.create_task(self._start())
        elif spec.model and not self._adopting and self._is_behind(*spec.model):
            self._adopting = asyncio.create_task(self._adopt(*spec.model))

    def _is_behind(self, settings: Settings, compatibility_id: str) -> bool:
        status = self._replica.status()
        serving = status.compatibility_id, self._replica.settings.served_model_name
        wanted = compatibility_id, settings.served_model_name
        return status.state == State.READY and serving != wanted

    async def _start(self) -> None:
        settings = self._replica.settings
        if self._has_other_code:
            self._failure = f"waits for {self._replica.status().node} to get the same Triptych"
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

    async def _adopt(self, settings: Settings, compatibility_id: str) -> None:
        try:
            await self._replica.adopt(settings, compatibility_id)
        except Exception as error:
            await self._fail(error)
        self._adopting, self._failure = None, ""

    async def _fail(self, error: Exception) -> None:
        if not isinstance(error, SetupError):
            log.error("The replica could not load.", exc_info=error)
        self._failure = f"failed: {error if isinstance(error, SetupError) else repr(error)}"
        await asyncio.sleep(RESTART_SECONDS)

    async def drain(self) -> None:
        """Returns once it is safe to kill. May be called again."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        if self._replica.pool.role is not Role.GATEWAY:
            await asyncio.sleep(NOTICE_SECONDS)
        await self._replica.stop()
