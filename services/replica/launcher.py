"""The contract of a launcher, and the one that hosts replicas in this process."""

import asyncio
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from triptych.protos.v1.admin_pb2 import PoolStatus
from triptych.runners.interface.errors import SetupError
from triptych.services.config.schema import ClusterConfig
from triptych.services.config.settings import LOOPBACK
from triptych.services.config.topology import PoolState, Role, State
from triptych.services.replica.replica import Replica
from triptych.services.runtime.directory import ClusterDirectory, WantedModel

# Stands for an unsettled pool of which no more is known.
UPDATING = PoolStatus(state=PoolState.UPDATING)


@dataclass(frozen=True)
class ClusterProgress:
    """How far a cluster is from running its config."""

    unsettled: dict[str, PoolStatus]  # The pools that are not yet as they should be, by name.
    gateways: list[str] = field(default_factory=list)  # The gRPC addresses of ready gateways.
    serving: bool = False  # Whether a gateway has reached every pool, and reports that.
    # Among several models: why each has failed, by its name. The fields above leave these out.
    failed_models: dict[str, str] = field(default_factory=dict)
    all_failed: bool = False

    @property
    def settled(self) -> bool:
        return self.serving and not self.unsettled


class Launcher(Protocol):
    """Starts and stops a cluster's replicas for `triptych serve`."""

    def start(self) -> None:
        """Begins to start the replicas."""

    def progress(self) -> ClusterProgress:
        """Returns at once. Raises SetupError if the cluster cannot start."""

    def stop(self, drain: bool = True) -> None:
        """Ends every replica that was started, gateways first. It may be called at any stage."""


class LocalLauncher:
    """Runs the replicas on one event loop, in a thread of their own. They still speak gRPC."""

    def __init__(
        self,
        config: ClusterConfig,
        directory: ClusterDirectory | None = None,
        advertise: str | None = None,
    ) -> None:
        """Given a directory, the config's one pool joins a cluster that someone else launches."""
        self._config = config
        self._advertise = advertise
        self._static = directory is not None
        self.directory = directory or ClusterDirectory()
        self.directory.models = {
            model.key: WantedModel(config.model_settings(model), is_default=not model.key)
            for model in config.models
        }
        self.replicas: list[Replica] = []
        for pool_id, pool in config.pools.items():
            # Pools cannot grow here, so none starts empty. Gateways cannot share a port here.
            size = 1 if pool.role is Role.GATEWAY else max(1, pool.minimum)
            settings = config.pool_settings(pool_id)
            self.replicas += [Replica(settings, pool_id, pool, self.directory) for _ in range(size)]
            if not self._static:
                status = PoolStatus(
                    name=str(pool_id),
                    role=pool.role,
                    device=pool.device,
                    target=size,
                    minimum=size,
                    ready=size,
                    state=PoolState.READY,
                )
                self.directory.pools.append(status)
        self._failures: dict[str, str] = {}  # By the models' keys.
        self._loop = asyncio.new_event_loop()
        self._started: Future[None] | None = None

    def start(self) -> None:
        threading.Thread(target=self._loop.run_forever, name="services", daemon=True).start()
        self._started = asyncio.run_coroutine_threadsafe(self._start_all(), self._loop)

    async def _start_all(self) -> None:
        # Replicas start one at a time, since imports on several threads at once can deadlock.
        for replica in self.replicas:
            if self._static or replica.pool.role is Role.GATEWAY:
                await replica.start(self._config.host, self._config.grpc_port, self._advertise)
                continue
            try:
                await replica.start(LOOPBACK)
            except SetupError as error:
                self._note_failure(replica, error)
                continue
            address = replica.status().address
            self.directory.peer_pools[address] = replica.pool_id
            is_store = replica.pool.role is Role.STORE
            (self.directory.stores if is_store else self.directory.peers).append(address)

    def _note_failure(self, replica: Replica, error: SetupError) -> None:
        """Raises the error unless another model may still work."""
        self._failures[replica.pool_id.model] = f"the {replica.pool_id} pool failed: {error}"
        if not replica.pool.role.runs_model or len(self._failures) == len(self._config.models):
            raise error
        for pool in self.directory.pools:
            if pool.name == str(replica.pool_id):
                pool.state = PoolState.FAILED
                pool.message = f"failed: {error}"
                pool.ready = 0

    def progress(self) -> ClusterProgress:
        done = bool(self._started and self._started.done())
        if self._started and done:
            self._started.result()
        statuses = [replica.status() for replica in self.replicas]
        unsettled = {s.pool: UPDATING for s in statuses if s.state == State.STARTING and not done}
        models = [model for status in statuses for model in status.models]
        failures = {model.key: model.message for model in models if model.message} | self._failures
        ready = [model.ready for model in models if model.key not in failures]
        return ClusterProgress(
            unsettled=unsettled,
            serving=self._static or (bool(ready) and all(ready)),
            failed_models={
                m.name: failures[m.key] for m in self._config.models if m.key in failures
            },
            all_failed=bool(models) and not ready,
        )

    def stop(self, drain: bool = True) -> None:
        if self._started:
            self._started.cancel()
            asyncio.run_coroutine_threadsafe(self._stop_all(drain), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._started = None

    async def _stop_all(self, drain: bool) -> None:
        for replica in sorted(self.replicas, key=lambda r: r.pool.role is not Role.GATEWAY):
            await replica.stop(drain)
