"""The environment of a Ray that we start on this machine. This module imports no Ray."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from triptych.runners.loading.disk_cache import cache_home
from triptych.services.runtime.state import default_folder

MAX_FOLDER_LENGTH = 35  # Ray adds up to 68 bytes for a socket, whose path may have 103.
LOCAL_ENVIRONMENT = {
    # No reports, and no look-up of a route to a public address. The last also binds to loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",  # Without it, any local user could run code as this one.
    "RAY_worker_niceness": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",  # Our lines name their replica, and may be JSON.
    # Ray shares its cores with the model, and nothing here reads these figures.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}
# These name where compiled GPU kernels are cached, and have these defaults within the home folder.
# vLLM's cache follows XDG_CACHE_HOME, and torch inductor's is in the system's temporary folder.
KERNEL_CACHES = {
    "TRITON_HOME": "",
    "FLASHINFER_WORKSPACE_BASE": "",
    "CUDA_CACHE_PATH": ".nv/ComputeCache",
}


@contextlib.contextmanager
def private_environment() -> Iterator[Path]:
    """Sets Ray's environment, and gives its home. Enter it before importing Ray. Leaving ends every
    new process."""
    saved = dict(os.environ)
    earlier = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory(prefix="triptych-") as home:
        # Ray's head asks the cloud's metadata addresses who it is, unless its home has this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(LOCAL_ENVIRONMENT)
        _keep_user_folders()
        os.environ.update(HOME=home, RAY_AUTH_TOKEN=secrets.token_hex(32))
        # Every user of the host may read and write Ray's own folders, so they go in a private one.
        if len(home) <= MAX_FOLDER_LENGTH:
            os.environ.setdefault("RAY_TMPDIR", home)
        try:
            yield Path(home)
        finally:
            end_processes(set(psutil.Process().children(recursive=True)) - earlier)
            os.environ.clear()
            os.environ.update(saved)


def _keep_user_folders() -> None:
    """Pins the user's caches, data, hub token and packages where they are, before HOME moves."""
    home = Path.home()
    os.environ["XDG_CACHE_HOME"] = str(cache_home())
    os.environ["XDG_DATA_HOME"] = str(default_folder().parents[1])
    os.environ.setdefault("PYTHONUSERBASE", str(home / ".local"))
    if os.access(home, os.W_OK):  # Triton fails on a cache that it cannot write.
        for variable, folder in KERNEL_CACHES.items():
            os.environ.setdefault(variable, str(home / folder))


def end_processes(processes: set[psutil.Process]) -> None:
    """Kills the processes. psutil checks each one's start time, so a reused id is safe."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
