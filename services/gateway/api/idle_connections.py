"""Keeps HTTP connections that send nothing from using up the gateway's file descriptors."""

import asyncio
import contextlib
import resource
import time
from collections.abc import Collection
from typing import Any

# Longer than clients' pools keep a connection, so that none is closed as a request sets out.
KEEP_ALIVE_SECONDS = 75
MAX_FILES = 1 << 20  # Linux's own ceiling, for a hard limit that is infinite.


def raise_file_limit() -> None:
    """Raises the soft limit on open files, often 1,024, to the hard one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS has a lower ceiling than it reports.
        soft = MAX_FILES if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def close_idle_connections(connections: Collection[Any], seconds: float) -> None:
    """Keeps closing those of uvicorn's connections that take too long over a request's headers.

    uvicorn's own timer runs only from the end of a response to the next byte. So it misses a
    connection that never sends anything, and one that stops within its headers.
    """
    idle_since: dict[tuple[Any, Any], float] = {}  # By connection and its last request.
    while True:
        await asyncio.sleep(min(seconds / 4, 5))
        now = time.monotonic()
        idle = [(c, c.cycle) for c in connections if not c.cycle or c.cycle.response_complete]
        idle_since = {key: idle_since.get(key, now) for key in idle}
        for (connection, last_request), since in idle_since.items():
            if now - since > seconds + KEEP_ALIVE_SECONDS * bool(last_request):
                connection.transport.close()
