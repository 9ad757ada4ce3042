"""Has `ray.init` start only the processes that a local cluster uses.

Ray has no options for this, so these are changes to its private code.
"""

import os
import subprocess
import sys
from typing import Any

import ray
from ray._private import node, services, utils

from triptych.services.cluster.ray import fork_client

_raylet: Any = ray._raylet  # Its stub lacks the names that are used here.

AGENT_FLAG = "--dashboard_agent_command="
# The raylet must have a dashboard agent, and ends with it. This one waits for the raylet's end.
IDLE_AGENT = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"]
AGENT_PORTS = (
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
)
UNUSED_PORT = -1

_start_ray_process = services.start_ray_process


def _start_with_idle_agent(command: list[str], *arguments: Any, **options: Any) -> Any:
    idle = AGENT_FLAG + subprocess.list2cmdline(IDLE_AGENT)
    command = [idle if word.startswith(AGENT_FLAG) else word for word in command]
    return _start_ray_process(command, *arguments, **options)


class LocalNode(node.Node):  # type: ignore[misc]
    def start_api_server(self, **_: Any) -> None:
        """Even with no dashboard, Ray would start its process, and wait for that."""

    def start_monitor(self) -> None:
        """The monitor is Ray's autoscaler, and no node can be added here."""

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        for name in AGENT_PORTS:  # The raylet waits for these, which its agent would write.
            _raylet.persist_port(self._session_dir, self._node_id, name, UNUSED_PORT)
        # The raylet then holds the other end of each agent's stdin.
        os.environ["RAY_enable_pipe_based_agent_to_parent_health_check"] = "1"  # noqa: SIM112
        if fork_client.SOCKET_PATH in os.environ:
            os.environ[fork_client.WORKER_SCRIPT] = self._ray_params.worker_path
            self._ray_params.worker_path = fork_client.__file__
        super().start_raylet(*arguments, **options)


def use_local_node() -> None:
    """Applies to every Ray that this process starts from now on."""
    node.Node = LocalNode
    services.start_ray_process = _start_with_idle_agent
    # Ray would import the dashboard's libraries here, to see whether they are installed.
    utils.get_dashboard_dependency_error = lambda: ImportError("there is no dashboard")
