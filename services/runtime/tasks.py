"""Ends asyncio tasks whose results are no longer wanted."""

import asyncio
from typing import Any


def discard(task: asyncio.Task[Any]) -> None:
    """Cancels a task, or takes its exception, which asyncio would log as never retrieved."""
    if not task.cancel() and not task.cancelled():
        task.exception()
