"""A runner's pools of pages, and how those look to a transport."""

import math
from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor

from triptych.connectors.transports.interface import Bytes, Memory


class PagePool(Protocol):
    """KV blocks, slots of recurrent state, or a GPU's staging bytes. Any thread may read or write
    pages that no step is writing."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of pages, and then the shape of one, with the heads of all ranks."""

    @property
    def page_shapes(self) -> Collection[tuple[int, ...]]:
        """The shapes of a page that `write` takes. Each back end's layout of KV has its own."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def tensor(self) -> Tensor | None:
        """The contiguous pages themselves, if a transport may reach them directly."""

    def read(self, first: int, count: int) -> Tensor:
        """These pages, contiguous and on the host."""

    def write(self, first: int, pages: Tensor) -> None:
        """Takes pages of any floating-point type, and any of `page_shapes`, from the host."""


class PoolMemory(Memory):
    """A pool as the bytes that it would have in a sender's type and layout. Only others than its
    own, or pages that are spread over ranks, need a pass through the pool's `read` and `write`."""

    def __init__(
        self, pool: PagePool, dtype: torch.dtype, page_shape: tuple[int, ...] = ()
    ) -> None:
        self._pool = pool
        self._dtype = dtype
        self._page_shape = page_shape or pool.shape[1:]
        self.page_bytes = math.prod(pool.shape[1:]) * dtype.itemsize
        self.size = pool.shape[0] * self.page_bytes
        self.alignment = self.page_bytes
        if pool.tensor is not None and (dtype, self._page_shape) == (pool.dtype, pool.shape[1:]):
            flat = pool.tensor.view(-1).view(torch.uint8)
            if flat.is_cpu:
                self.host = flat.numpy()
                self.alignment = 1
            else:
                self.device = flat

    def read(self, offset: int, size: int) -> Bytes:
        if self.host is not None:
            return self.host[offset : offset + size]
        pages = self._pool.read(offset // self.page_bytes, size // self.page_bytes)
        return pages.view(-1).view(torch.uint8).numpy()

    def write(self, offset: int, data: Bytes) -> None:
        if self.host is not None:
            self.host[offset : offset + len(data)] = data
        else:
            pages = torch.from_numpy(data if data.flags.writeable else data.copy()).view(
                self._dtype
            )
            self._pool.write(offset // self.page_bytes, pages.view(-1, *self._page_shape))
