"""Runs a cluster on Ray for as long as this process lives."""

import contextlib
import logging
import secrets
from typing import Any

import psutil

from triptych.runners.interface.errors import SetupError
from triptych.services.cluster.ray.fork_server import fork_server
from triptych.services.cluster.ray.local import end_processes, private_environment
from triptych.services.cluster.release import Release, move_password_to_environment
from triptych.services.config.schema import ClusterConfig
from triptych.services.config.topology import Device, PoolState
from triptych.services.replica.launcher import ClusterProgress
from triptych.services.runtime.machine import usable_cores

OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum. No data of ours passes through it.


def connect(address: str, namespace: str, **options: Any) -> None:
    import ray

    # Ray would store this process's command line in its head, with any --api-key.
    ray._private.utils.get_entrypoint_name = lambda: "triptych"
    try:
        ray.init(address, namespace=namespace, logging_level=logging.ERROR, **options)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"cannot use Ray at {address}: {cause}") from None


def _start_local_ray(namespace: str) -> None:
    from triptych.services.cluster.ray.local_node import use_local_node

    use_local_node()
    connect(
        "local",
        namespace,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        # The extra one is for the replicas that reserve only a token amount.
        num_cpus=usable_cores() + 1,
        # Ray would start a worker for each core, and wait for them all.
        _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
    )


class RayLauncher:
    """Starts replicas on Ray. It imports Ray late, since Ray reads its environment at import."""

    def __init__(self, config: ClusterConfig, address: str | None) -> None:
        config = move_password_to_environment(config)
        # With no name, pins and adapters stay in Ray's head, and so end with this run.
        self._release = Release.of(config.model_copy(update={"cluster_name": None}))
        self._address = address
        self._cleanup = contextlib.ExitStack()
        self._drain_seconds = config.gateway_stop_seconds

    def start(self) -> None:
        if self._address is None:
            home = self._cleanup.enter_context(private_environment())
            # Neuron's SDK may load with torch, before Ray has said which cores a replica has.
            if all(pool.device is not Device.NEURON for pool in self._release.pools.values()):
                self._cleanup.enter_context(fork_server(home))
        from triptych.services.cluster.ray.supervisor import Supervisor, take_down

        self._cleanup.callback(self._disconnect)
        namespace = f"triptych-{secrets.token_hex(3)}"
        if self._address:
            connect(self._address, namespace)
        else:
            _start_local_ray(namespace)
        self._supervisor = Supervisor(self._release, detached=False)
        self._cleanup.callback(lambda: take_down(self._drain_seconds))
        self._cleanup.callback(self._supervisor.close)

    def progress(self) -> ClusterProgress:
        progress = self._supervisor.progress
        for name, pool in progress.unsettled.items():
            if pool.state == PoolState.WAITING and self._address is None:  # No node will be added.
                raise SetupError(f"the {name} pool cannot run on this machine: it {pool.message}")
        return progress

    def stop(self, drain: bool = True) -> None:
        if not drain:
            self._drain_seconds = 0
        self._cleanup.close()

    def _disconnect(self) -> None:
        import ray

        # Listed first: once the raylet has gone, its workers are no longer our descendants.
        started = set() if self._address else set(psutil.Process().children(recursive=True))
        ray.shutdown()
        end_processes(started)
