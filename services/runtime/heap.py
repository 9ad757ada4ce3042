"""Tunes Python's cycle collector and the C library's allocator for a long-lived process."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. It would otherwise map and unmap each, and the page faults of
    a picture's buffers cost more than the work on them."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc allows.
        mallopt(M_TRIM_THRESHOLD, 256 << 20)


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
