"""The supervisor as a Ray Serve application, which is what KubeRay's RayService deploys.

The Helm chart names `app` and its deployment `supervisor`, and passes the config as `user_config`.
Serve gives no new config to a replica that is still starting, and ends one that refuses a config.
So `supervisor` only checks a config and stores it, and a second deployment acts on it.
"""

import asyncio
import json
import logging
import pickle
import threading
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ray import serve

from triptych.runners.interface.errors import SetupError
from triptych.services.cluster.preflight import complete_config
from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.cluster.ray.named_replica import check_same_trust
from triptych.services.cluster.ray.pending_release import make_release
from triptych.services.cluster.ray.placement import NOMINAL_AMOUNT
from triptych.services.cluster.ray.supervisor import Supervisor
from triptych.services.cluster.release import Release, code_digest, forwarded_environment
from triptych.services.cluster.secret_files import read_secret_files
from triptych.services.config.spelling import spell
from triptych.services.config.validation import parse_config
from triptych.services.runtime.logs import configure_logging

log = logging.getLogger(__name__)

WANTED_CONFIG = "wanted-config-1"  # The last config that passed its checks, as JSON.
RELEASE_PREFIX = "release/"  # Then comes the digest of the code, which alone can read this pickle.
POLL_SECONDS = 0.5
RETRY_SECONDS = 15


class ConfigReceiver:
    """Stores each good config. Serve shows a refusal's cause in the application's status."""

    def __init__(self, control_loop: object) -> None:
        """The argument only makes the other deployment a part of the application."""

    def reconfigure(self, fields: dict[str, Any]) -> None:
        read_secret_files()
        try:
            config = complete_config(parse_config(fields), download=False)
            check_same_trust(config)
        except SetupError as error:
            raise SetupError(f"the config is refused, and nothing has changed: {error}") from None
        ClusterStore(Section.SUPERVISOR)[WANTED_CONFIG] = json.dumps(spell(config)).encode()


class ControlLoop:
    """Hosts the supervisor, and gives it a release of each stored config."""

    async def __init__(self) -> None:  # type: ignore[misc]
        configure_logging("text", "supervisor")
        self._store = ClusterStore(Section.SUPERVISOR)
        self._key = RELEASE_PREFIX + code_digest()
        self._supervisor: Supervisor | None = None
        self._closing = threading.Event()
        read_secret_files()
        if stored := self._store.get(self._key):  # It stays in force if the hub is down by now.
            self._run(replace(pickle.loads(stored), environment=forwarded_environment()))
        threading.Thread(target=self._follow_configs, name="configs", daemon=True).start()
        # KubeRay deletes the old Ray cluster once every deployment of the new one has started.
        while not self._serves_all():
            await asyncio.sleep(POLL_SECONDS)

    def _serves_all(self) -> bool:
        progress = self._supervisor and self._supervisor.progress
        return bool(progress and progress.settled and not progress.failed_models)

    def _follow_configs(self) -> None:
        applied = None
        while not self._closing.wait(POLL_SECONDS):
            try:
                self._follow_secrets()
                wanted = self._store.get(WANTED_CONFIG)
                if wanted and wanted != applied:
                    applied = wanted if self._apply(wanted) else None
            except Exception as error:
                text = "The config cannot be applied yet, so nothing has changed: %s"
                log.error(text, error, exc_info=not isinstance(error, SetupError))
                self._closing.wait(RETRY_SECONDS)

    def _follow_secrets(self) -> None:
        """Replaces the replicas that hold a key which has changed."""
        read_secret_files()
        environment = forwarded_environment()
        if self._supervisor and self._supervisor.release.environment != environment:
            self._run(replace(self._supervisor.release, environment=environment))

    def _apply(self, wanted: bytes) -> bool:
        """Gives up, and returns False, if another config comes while this one waits."""
        say = cache(partial(log.info, "The config is not applied yet: %s."))  # Each reason once.

        def keep_waiting(reason: str) -> bool:
            say(reason)
            self._follow_secrets()
            return not self._closing.wait(POLL_SECONDS) and self._store.get(WANTED_CONFIG) == wanted

        release = make_release(parse_config(json.loads(wanted)), keep_waiting)
        if not release:
            return False
        self._store[self._key] = pickle.dumps(replace(release, environment={}))
        self._run(release)
        return True

    def _run(self, release: Release) -> None:
        configure_logging(release.config.log_format, "supervisor")
        if self._supervisor:
            self._supervisor.release = release
        else:
            self._supervisor = Supervisor(release, detached=True)

    def __del__(self) -> None:
        self._closing.set()
        if self._supervisor:
            self._supervisor.close()


# Only the head's pod has the keys that replicas are given.
_ON_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": NOMINAL_AMOUNT}}
_control_loop = serve.deployment(ControlLoop, name="control-loop", ray_actor_options=_ON_HEAD)
app = serve.deployment(ConfigReceiver, name="supervisor").bind(_control_loop.bind())
