"""The contract of a launcher, and the one that hosts replicas in this process."""

import asyncio
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from triptych.protos.v1.admin_pb2 import PoolStatus
from triptych.runners.interface.errors import SetupError
from triptych.services.config.schema import Config
from triptych.services.config.settings import LOOPBACK
from triptych.services.config.topology import Pool, PoolState, Role, State, model_of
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
        config: Config,
        directory: ClusterDirectory | None = None,
        advertise: str | None = None,
    ) -> None:
        """Given a directory, the config's one pool joins a cluster that someone else launches."""
        self._config, self._advertise, self._static = config, advertise, directory is not None
        self.directory = directory or ClusterDirectory()
        # Pools cannot grow here, so none starts empty. Gateways cannot share a port here.
        pools, self._models = config.all_pools().items(), config.by_model()
        sizes = {name: 1 if p.role is Role.GATEWAY else max(1, p.minimum) for name, p in pools}
        self.replicas = [
            Replica(
                self._models.get(model_of(name), config).settings_for(pool),
                name,
                pool,
                self.directory,
            )
            for name, pool in pools
            for _ in range(sizes[name])
        ]
        gateway = Pool(role=Role.GATEWAY)
        for key, model in self._models.items():
            self.directory.models[key] = WantedModel(
                model.settings_for(gateway), is_default=not key
            )
        self._failures: dict[str, str] = {}  # By the models' keys.
        if not self._static:
            for name, pool in pools:
                status = PoolStatus(name=name, role=pool.role, device=pool.device)
                status.target = status.minimum = status.ready = sizes[name]
                status.state = PoolState.READY
                self.directory.pools.append(status)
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
            status, is_store = replica.status(), replica.pool.role is Role.STORE
            self.directory.peer_pools[status.address] = status.pool
            (self.directory.stores if is_store else self.directory.peers).append(status.address)

    def _note_failure(self, replica: Replica, error: SetupError) -> None:
        """Raises the error unless another model may still work."""
        name = replica.status().pool
        self._failures[model_of(name)] = f"the {name} pool failed: {error}"
        if not replica.pool.role.runs_model or self._failures.keys() == self._models.keys():
            raise error
        for pool in self.directory.pools:
            if pool.name == name:
                pool.state, pool.message, pool.ready = PoolState.FAILED, f"failed: {error}", 0

    def progress(self) -> ClusterProgress:
        done = bool(self._started and self._started.done())
        if self._started and done:
            self._started.result()
        statuses = [replica.status() for replica in self.replicas]
        unsettled = {s.pool: UPDATING for s in statuses if s.state == State.STARTING and not done}
        models = [model for status in statuses for model in status.models]
        failures = {model.key: model.message for model in models if model.message} | self._failures
        ready = [model.ready for model in models if model.key not in failures]
        failed = {self._models[key].name: cause for key, cause in failures.items()}
        serving, all_failed = (
            self._static or (bool(ready) and all(ready)),
            bool(models) and not ready,
        )
        return ClusterProgress(unsettled, [], serving, failed, all_failed)

    def stop(self, drain: bool = True) -> None:
        if self._started:
            self._started.cancel()
            asyncio.run_coroutine_threadsafe(self._stop_all(drain), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._started = None

    async def _stop_all(self, drain: bool) -> None:
        for replica in sorted(self.replicas, key=lambda r: r.pool.role is not Role.GATEWAY):
            await replica.stop(drain)
