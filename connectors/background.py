"""Threads for work that must never delay a tower or a stream."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

NICENESS = 10


def background_threads(count: int, name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, name, _lower_priority)


def _lower_priority() -> None:
    if sys.platform == "linux":  # Elsewhere, niceness belongs to the whole process.
        os.nice(NICENESS)
