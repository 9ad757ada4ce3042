"""The contract of a launcher, and the one that hosts replicas in this process."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from triptych.services.replica import Replica
from triptych.services.settings import LOOPBACK, Settings
from triptych.services.topology import Directory, Pool, Role, State


class Launcher(Protocol):
    def start(self) -> None:
        """Begins to start the replicas."""

    def pending(self) -> list[str]:
        """The pools that are still starting. Raises SetupError if one has failed."""

    def stop(self, drain: bool = True) -> None:
        """Ends all that it started, gateways first. May be called at any stage."""


class LocalLauncher:
    """Runs the replicas on one event loop, in a thread of their own. They still speak gRPC."""

    def __init__(
        self,
        settings: Settings,
        pools: Sequence[Pool],
        directory: Directory | None = None,
        advertise: str | None = None,
    ) -> None:
        """With a directory, the one pool is part of a cluster that someone else launches."""
        self._settings, self._advertise, self._alone = settings, advertise, directory is not None
        self.directory = directory or Directory()
        cluster = () if self._alone else tuple(pools)
        self.replicas = [
            Replica(settings, pool, self.directory, cluster)
            for pool in pools
            for _ in range(pool.replicas)
        ]
        self._loop = asyncio.new_event_loop()
        self._started: Future[None] | None = None

    def start(self) -> None:
        threading.Thread(target=self._loop.run_forever, name="services", daemon=True).start()
        self._started = asyncio.run_coroutine_threadsafe(self._start_all(), self._loop)

    async def _start_all(self) -> None:
        # One at a time, since imports on several threads at once can deadlock.
        for replica in self.replicas:
            if self._alone or replica.pool.role is Role.GATEWAY:
                await replica.start(self._settings.host, self._settings.grpc_port, self._advertise)
                continue
            await replica.start(LOOPBACK)
            is_store = replica.pool.role is Role.STORE
            known = self.directory.stores if is_store else self.directory.peers
            known.append(replica.status().address)

    def pending(self) -> list[str]:
        if self._started and self._started.done():
            self._started.result()
        starting = (r.pool.name for r in self.replicas if r.status().state == State.STARTING)
        return list(dict.fromkeys(starting))

    def stop(self, drain: bool = True) -> None:
        if self._started:
            self._started.cancel()
            asyncio.run_coroutine_threadsafe(self._stop_all(drain), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._started = None

    async def _stop_all(self, drain: bool) -> None:
        for replica in sorted(self.replicas, key=lambda r: r.pool.role is not Role.GATEWAY):
            await replica.stop(drain)
