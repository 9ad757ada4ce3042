"""Tunes Python's cycle collector and the C library's allocator for a long-lived process."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

# The numbers of mallopt's parameters, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_MAX = -4
HEAP_BYTES = 64 << 20  # The most that one heap of a thread's arena holds.


def keep_freed_memory() -> None:
    """Has glibc reuse the memory that it frees from now on. It would otherwise give large blocks
    back at once, and a picture's page faults cost more than the work on it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2 * HEAP_BYTES)
        mallopt(M_TOP_PAD, HEAP_BYTES)  # Otherwise a heap is unmapped as soon as it is empty.


@contextlib.contextmanager
def freezing_gc() -> Iterator[None]:
    """Exempts all that the block creates from garbage collection. Imports make millions of objects
    that never die, and tracing them would pause every stream at each full collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
