"""Large buffers straight from the operating system."""

import contextlib
import math
import mmap

import torch
from torch import Tensor


def lazy_zeros(*shape: int, dtype: torch.dtype = torch.float32, huge: bool = True) -> Tensor:
    """Returns zeros that take memory only as they are written, in huge pages if there are any."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.zeros(shape, dtype=dtype)
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        with contextlib.suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=dtype).view(shape)


class Arena:
    """Lays weights end to end, so that small ones share huge pages and stream in order."""

    SLAB_BYTES = 128 << 20

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def store(self, tensor: Tensor) -> Tensor:
        """Returns a contiguous copy that starts on a cache line."""
        size = -(-tensor.nbytes // 64) * 64
        if size > len(self._free):
            self._free = lazy_zeros(max(size, self.SLAB_BYTES), dtype=torch.uint8)
        place = self._free[: tensor.nbytes]
        self._free = self._free[size:]
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
