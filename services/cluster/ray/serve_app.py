"""The supervisor as a Ray Serve application, which is what KubeRay's RayService deploys.

The Helm chart names `app` and its deployment, and passes the config as `user_config`.
"""

import asyncio
from typing import Any

from ray import serve

from triptych.services.cluster.preflight import complete_config
from triptych.services.cluster.ray.supervisor import Supervisor
from triptych.services.cluster.ray.trust import check_same_trust
from triptych.services.cluster.release import Release
from triptych.services.config.schema import parse_config
from triptych.services.runtime.logs import configure_logging


class ServedSupervisor:
    """Hosts the supervisor, and gives it each config that Serve passes on."""

    def __init__(self) -> None:
        self._supervisor: Supervisor | None = None

    async def reconfigure(self, fields: dict[str, Any]) -> None:
        release = await asyncio.to_thread(lambda: Release.of(complete_config(parse_config(fields))))
        await asyncio.to_thread(check_same_trust, release.config)
        if self._supervisor:
            self._supervisor.release = release
            return
        configure_logging(release.config.log_format, "supervisor")
        self._supervisor = Supervisor(release, detached=True)
        # KubeRay deletes the old Ray cluster once the new one's application is running.
        while not self._supervisor.progress.settled:
            await asyncio.sleep(0.5)

    def __del__(self) -> None:
        if self._supervisor:
            self._supervisor.close()


app = serve.deployment(ServedSupervisor, name="supervisor").bind()
