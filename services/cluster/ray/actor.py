"""A replica as a Ray actor. Requests never pass through Ray."""

import asyncio
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import ray

from triptych.protos.v1.admin_pb2 import ClusterStatus
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import WeightsSummary
from triptych.runners.loading.download_progress import reporting_downloads
from triptych.runners.loading.hub import HUB_VARIABLES, use_hub
from triptych.services.cluster.ray.kept_store import KeptStore
from triptych.services.cluster.ray.pins import PinnedSizes
from triptych.services.cluster.ray.ranks import RankActors
from triptych.services.cluster.release import code_digest
from triptych.services.config.schema import ClusterConfig
from triptych.services.config.settings import Settings
from triptych.services.config.topology import Pool, PoolId, Role, Size, State
from triptych.services.replica.replica import Replica
from triptych.services.runtime.directory import ClusterDirectory, WantedModel
from triptych.services.runtime.heap import freezing_gc
from triptych.services.runtime.keys import CLUSTER_TOKEN
from triptych.services.runtime.logs import configure_logging
from triptych.services.runtime.measurements import Measurements

log = logging.getLogger(__name__)

RESTART_SECONDS = 15  # The pause after a failed start.
NOTICE_SECONDS = 1  # The time for gateways to learn that a replica is leaving.
# Names a file whose existence means that this node is about to stop, so its gateway must drain.
# Ray gives actors no warning, and unlike a route, a file is out of reach of the gateway's clients.
DRAIN_FILE = "TRIPTYCH_DRAIN_FILE"
DRAIN_FILE_POLL_SECONDS = 0.25
WAITING_NEWS_SECONDS = 1  # Waiting requests bring the supervisor's tick forward at most this often.


@dataclass(frozen=True)
class GatewaySpec:
    """What the supervisor tells only gateways."""

    config: ClusterConfig
    models: dict[str, WantedModel | None]  # By key. None keeps the version that is served.
    peers: dict[str, PoolId]  # The ready workers, by address.
    cluster: bytes  # A ClusterStatus with the pools, and the replicas that are not peers.


@dataclass(frozen=True)
class ReplicaSpec:
    """What the supervisor tells a replica."""

    stores: list[str]
    gateway: GatewaySpec | None = None
    # The pool that the replica is now in, with its role. A switch of roles changes these.
    pool: tuple[PoolId, Role] | None = None
    # The variables to start with. They hold keys, so they are no arguments of the actor: Ray's
    # head stores those, and with fault tolerance writes them to Redis.
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    has_served_all: bool = False  # Whether any gateway has ever had every model ready.


class ReplicaActor:
    """Hosts one replica, and answers the supervisor's calls.

    While no supervisor calls, the replica serves with the peers that it last heard of. Ray makes
    the actor again, with the same arguments, whenever its process dies.
    """

    def __init__(
        self,
        settings: Settings,
        pool_id: PoolId,
        pool: Pool,
        code: str | None,
        weights: WeightsSummary | None,
    ) -> None:
        """`code` is the digest that this node's installation must have, if any."""
        is_gateway = pool.role is Role.GATEWAY
        self._drain_file = os.environ.get(DRAIN_FILE) if is_gateway else None
        self._has_other_code = code is not None and code != code_digest()
        self._kept = KeptStore(settings)
        self._directory = ClusterDirectory(
            cluster_store=self._kept, weights=weights, note_waiting=self._note_waiting
        )
        self._host: str = ray.util.get_node_ip_address()
        self._rank_actors = RankActors(pool)
        self._replica = Replica(
            settings,
            pool_id,
            pool,
            self._directory,
            shares_ports=True,
            own_host=self._host,
            start_rank=self._rank_actors.start,
        )
        configure_logging(settings.log_format, self._replica.status().id)
        self._starting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._message = ""
        self._download = ""
        self._token: str | None = None
        self._news = asyncio.Event()
        self._next_waiting_news = 0.0

    async def report(self, spec: ReplicaSpec | None) -> tuple[bytes, str, str]:
        """Applies a spec. Returns a ReplicaStatus, why the replica cannot start, and how far its
        download of weights is."""
        if spec:
            self._apply_spec(spec)
        status = self._replica.status()
        if self._stopping:
            status.state = State.DRAINING
        elif self._message and status.state == State.STARTING:
            status.state = State.PENDING if self._has_other_code else State.FAILED
        return status.SerializeToString(), self._message, self._download

    async def news(self) -> None:
        """Returns once this gateway has a reason for the supervisor to act before its next tick:
        a new pin, or a request that waits for an empty pool."""
        await self._news.wait()
        self._news.clear()

    def _note_waiting(self) -> None:
        if time.monotonic() >= self._next_waiting_news:
            self._next_waiting_news = time.monotonic() + WAITING_NEWS_SECONDS
            self._news.set()

    def _note_download(self, phrase: str) -> None:
        self._download = phrase

    def _pin(
        self, loop: asyncio.AbstractEventLoop, config: ClusterConfig, sizes: Mapping[str, Size]
    ) -> None:
        """Runs on another thread than the loop's."""
        PinnedSizes(self._kept).put(config.pools, sizes)
        loop.call_soon_threadsafe(self._news.set)

    async def measurements(self) -> Measurements:
        return self._replica.measurements()

    def _apply_spec(self, spec: ReplicaSpec) -> None:
        token = spec.environment.get(CLUSTER_TOKEN)
        if self._starting and token != self._token:
            log.warning("The cluster has another token, so this replica restarts to take it on.")
            os._exit(1)
        self._token = token
        self._directory.stores = spec.stores
        self._directory.has_served_all = spec.has_served_all
        if spec.pool:
            self._replica.switch_role(*spec.pool)
        if spec.gateway:
            self._apply_gateway_spec(spec.gateway)
        if not self._starting and (self._directory.models or not spec.gateway):
            self._starting = asyncio.create_task(self._run(spec.environment))

    def _apply_gateway_spec(self, spec: GatewaySpec) -> None:
        directory = self._directory
        cluster = ClusterStatus.FromString(spec.cluster)
        directory.peers = list(spec.peers)
        directory.peer_pools = spec.peers
        directory.pools = list(cluster.pools)
        directory.others = list(cluster.replicas)
        directory.changes = list(cluster.changes)
        directory.scale = partial(self._pin, asyncio.get_running_loop(), spec.config)
        wanted = {key: model or directory.models.get(key) for key, model in spec.models.items()}
        directory.models = {key: model for key, model in wanted.items() if model}
        status = self._replica.status()
        if self._replica.gateway and directory.models and status.state == State.READY:
            self._replica.gateway.follow(directory.models, spec.config.limits, status.node)

    def _node_is_stopping(self) -> bool:
        return bool(self._drain_file and Path(self._drain_file).exists())

    async def _run(self, environment: dict[str, str]) -> None:
        """Starts the replica, and drains it when its node is about to stop."""
        use_hub(environment)
        os.environ.update({name: environment[name] for name in environment.keys() - HUB_VARIABLES})
        if not self._node_is_stopping():
            await self._start()
        if self._drain_file:
            while not self._node_is_stopping():
                await asyncio.sleep(DRAIN_FILE_POLL_SECONDS)
            log.info("%s exists, so this gateway leaves.", self._drain_file)
            await self.drain()

    async def _start(self) -> None:
        settings = self._replica.settings
        if self._has_other_code:
            self._message = f"waits for {self._replica.status().node} to get the same Triptych"
            await asyncio.sleep(RESTART_SECONDS)
            os._exit(1)
        try:
            await self._rank_actors.create()
            with freezing_gc(), reporting_downloads(self._note_download):
                if self._replica.pool.role is Role.GATEWAY:
                    await self._kept.check_shared()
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
        """Returns once the actor is safe to kill. Any release may call it, and more than once."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)
        # The actor keeps the node's resources, so that Ray puts its successor on another node.
        while self._node_is_stopping():
            await asyncio.sleep(DRAIN_FILE_POLL_SECONDS)

    async def _stop(self) -> None:
        if self._replica.pool.role is not Role.GATEWAY:
            await asyncio.sleep(NOTICE_SECONDS)
        await self._replica.stop()
