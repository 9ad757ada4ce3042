"""Host memory for data that comes and goes, which transports need to export only once."""

import contextlib
import mmap
import sys
from collections.abc import Sequence

import numpy as np

from triptych.connectors.transports.interface import Bytes, HostMemory, page_runs

PAGE_BYTES = 16 << 10
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names it only from 3.13 on.


def pages_for(size: int) -> int:
    return -(-size // PAGE_BYTES)


def lazy_bytes(size: int) -> Bytes:
    """Returns bytes that take memory only once they are written."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    with contextlib.suppress(AttributeError, OSError):  # Only some kernels have huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Arena(HostMemory):
    """Hands out pages, which take memory only once they are written. One thread allocates."""

    def __init__(self, size: int) -> None:
        super().__init__(lazy_bytes(size))
        self._freed: list[int] = []
        self._untouched = range(size // PAGE_BYTES)

    @property
    def free_bytes(self) -> int:
        return (len(self._freed) + len(self._untouched)) * PAGE_BYTES

    def allocate(self, size: int) -> list[int] | None:
        """Pages for this many bytes, in ascending order; None if too few are free."""
        if size > self.free_bytes:
            return None
        kept = max(0, len(self._freed) - pages_for(size))
        pages = self._freed[kept:]
        self._freed[kept:] = []
        fresh = pages_for(size) - len(pages)
        pages += self._untouched[:fresh]
        self._untouched = self._untouched[fresh:]
        return sorted(pages)

    def free(self, pages: Sequence[int]) -> None:
        self._freed += pages

    def put(self, pages: Sequence[int], data: bytes | bytearray) -> None:
        source = np.frombuffer(data, np.uint8)
        for start, target, size in page_runs(enumerate(pages), PAGE_BYTES):
            self.write(target, source[start : start + size])

    def get(self, pages: Sequence[int], size: int) -> bytes:
        """The first `size` bytes of these pages."""
        runs = page_runs(enumerate(pages), PAGE_BYTES)
        return b"".join(self.read(at, min(run, size - start)).data for start, at, run in runs)
