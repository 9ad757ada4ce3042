"""A replica as a Ray Serve deployment. Requests never pass through Serve."""

import asyncio
import logging
import time

import ray

from triptych.runners.errors import SetupError
from triptych.services.cluster.registry import BEAT_SECONDS, Registry
from triptych.services.heap import long_lived
from triptych.services.logs import configure_logging
from triptych.services.replica import Replica
from triptych.services.settings import Settings
from triptych.services.topology import Directory, Pool, Role

log = logging.getLogger(__name__)

# While a cluster comes up, replicas look for each other more often.
EAGER_SECONDS, EAGER_BEAT_SECONDS = 15, 0.25


class ServedReplica:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, pool: Pool, cluster: tuple[Pool, ...], cluster_id: str
    ) -> None:
        configure_logging()
        self._registry, self._directory = Registry(cluster_id), Directory()
        self._replica = Replica(settings, pool, self._directory, cluster)
        self._beating: asyncio.Task[None] | None = None
        try:
            with long_lived():
                if pool.role is Role.GATEWAY:
                    await self._replica.start(settings.host, settings.grpc_port)
                else:
                    await self._replica.start(ray.util.get_node_ip_address())
        except SetupError as error:
            self._registry.report_failure(str(error))
            await asyncio.sleep(5)  # At start-up the launcher ends us first, with no traceback.
            raise
        await asyncio.to_thread(self._sync)
        self._beating = asyncio.create_task(self._keep_beating())

    def _sync(self) -> None:
        status = self._replica.status()
        self._registry.refresh(self._directory, status)
        self._registry.beat(status)

    async def _keep_beating(self) -> None:
        eager_until = time.monotonic() + EAGER_SECONDS
        while True:
            await asyncio.sleep(
                EAGER_BEAT_SECONDS if time.monotonic() < eager_until else BEAT_SECONDS
            )
            try:
                await asyncio.to_thread(self._sync)
            except Exception as error:
                log.warning("Ray's head is out of reach; keeping the last peer list: %s", error)

    async def __del__(self) -> None:
        """Ray Serve awaits this before it ends the process."""
        if self._beating:
            await self._replica.stop()
            self._beating.cancel()
            await asyncio.to_thread(self._registry.leave, self._replica.status())
