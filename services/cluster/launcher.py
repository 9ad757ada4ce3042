"""Starts a cluster's pools on Ray Serve, one application a pool."""

import contextlib
import logging
import secrets
from collections.abc import Sequence
from typing import Any

import psutil

from triptych.runners.errors import SetupError
from triptych.services.cluster.local_ray import (
    WORKER_ENVIRONMENT,
    end_processes,
    private_environment,
)
from triptych.services.settings import Settings
from triptych.services.topology import Pool, Role

# Replicas on one host share all of its cores, so each reserves only a token amount.
REPLICA_CPUS = 0.01
OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum. No data of ours passes through it.


class RayLauncher:
    """Ray is imported late, since a local one reads its environment at import."""

    def __init__(self, settings: Settings, pools: Sequence[Pool], address: str | None) -> None:
        self._settings, self._pools, self._address = settings, tuple(pools), address
        self._id = f"triptych-{secrets.token_hex(3)}"
        self._cleanup = contextlib.ExitStack()
        self._deployed = False

    def start(self) -> None:
        if self._address is None:
            self._cleanup.enter_context(private_environment())
        import ray

        from triptych.services.cluster.registry import Registry

        self._cleanup.callback(self._disconnect)
        local = {
            "include_dashboard": False,
            "object_store_memory": OBJECT_STORE_BYTES,
            # Ray starts this many workers ahead: one for each replica, and one for the controller.
            "num_cpus": 1 + sum(pool.replicas for pool in self._pools),
        }
        try:
            options = {} if self._address else local
            ray.init(self._address or "local", logging_level=logging.ERROR, **options)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise SetupError(f"cannot use Ray at {self._address or 'this host'}: {cause}") from None
        from ray import serve  # Only now, so that it overlaps the workers' start.

        self._registry = Registry(self._id)
        logs = {"log_level": "WARNING", "enable_access_log": False}
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(proxy_location="Disabled", logging_config=logs)
        targets = [
            serve.RunTarget(self._application(pool), self._name(pool), None, logs)
            for pool in self._pools
        ]
        self._deployed = True
        serve.run_many(
            targets,
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )

    def _name(self, pool: Pool) -> str:
        return f"{self._id}-{pool.name}"

    def _application(self, pool: Pool) -> Any:
        import ray
        from ray import serve

        from triptych.services.cluster.deployment import ServedReplica

        actor: dict[str, Any] = {"num_cpus": REPLICA_CPUS}
        if self._address:
            actor["runtime_env"] = {"env_vars": WORKER_ENVIRONMENT}
        if pool.role is Role.GATEWAY:  # Where the operator asked for its ports.
            actor["resources"] = {f"node:{ray.util.get_node_ip_address()}": 0.001}
        deployment = serve.deployment(
            ServedReplica,
            name=pool.name,
            num_replicas=pool.replicas,
            ray_actor_options=actor,
            health_check_period_s=3,
            graceful_shutdown_wait_loop_s=0.05,
            graceful_shutdown_timeout_s=self._settings.drain_seconds + 5,
        )
        return deployment.bind(self._settings, pool, self._pools, self._id)

    def pending(self) -> list[str]:
        from ray import serve

        if failure := self._registry.failure():
            raise SetupError(failure)
        applications, pending = serve.status().applications, []
        for pool in self._pools:
            application = applications.get(self._name(pool))
            if application and application.status == "DEPLOY_FAILED":
                messages = [
                    application.message,
                    *(d.message for d in application.deployments.values()),
                ]
                cause = "\n".join(messages).strip().rpartition("\n")[2]
                raise SetupError(f"the {pool.name} pool failed to start: {cause}")
            if not application or application.status != "RUNNING":
                pending.append(pool.name)
        return pending

    def stop(self, drain: bool = True) -> None:
        with self._cleanup:
            if not self._deployed:
                return
            from ray import serve

            self._deployed = False
            # Once the gateway has drained the others are idle, and a local Ray ends them.
            for pool in sorted(self._pools, key=lambda pool: pool.role is not Role.GATEWAY):
                if self._address or (drain and pool.role is Role.GATEWAY):
                    serve.delete(self._name(pool), _blocking=drain)
            self._registry.clear()

    def _disconnect(self) -> None:
        import ray

        # Listed first: once the raylet has gone, its workers are no longer our descendants.
        started = set() if self._address else set(psutil.Process().children(recursive=True))
        ray.shutdown()
        end_processes(started)
