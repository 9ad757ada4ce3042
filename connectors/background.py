"""Threads of a low priority, for the work around a model."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

# Decoding gives way to towers and to an accelerator's engine. An engine on a CPU is nicer still,
# or streams that never pause would starve it.
DECODING_NICENESS = 5
CACHING_NICENESS = 10  # No request waits for a cache to be filled.


def background_threads(
    count: int, name: str, niceness: int = CACHING_NICENESS
) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, name, _lower_priority, (niceness,))


def _lower_priority(niceness: int) -> None:
    if sys.platform == "linux":  # Elsewhere, niceness belongs to the whole process.
        os.nice(niceness)
