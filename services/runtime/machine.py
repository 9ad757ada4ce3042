"""How much of this machine the process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores allowed by affinity and quota. Ray sets OMP_NUM_THREADS, so that is ignored."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for folder in _cgroup_folders("cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(limits)


def available_memory() -> int:
    """The bytes that this process can still use. Page cache counts as available."""
    limits = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        for limit in _numbers(folder, "memory.max", "memory.limit_in_bytes"):
            stat = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
            limits.append(limit - int(stat.get("anon") or stat.get("total_rss") or 0))
    return max(0, min(limits))


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 2 or 1 of the hierarchy."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (relative, *relative.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these cgroup files, without "max" and -1, which mean no limit."""
    return [int(word) for name in names for word in _text(folder / name).split() if word.isdigit()]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
