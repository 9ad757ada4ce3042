"""The contract that every transport keeps: a replica exports memory, and others read from it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from triptych.protos.internal.transport_pb2 import MemoryOffer

if TYPE_CHECKING:
    from torch import Tensor

Bytes = NDArray[np.uint8]

# Transports that copy do so in pieces of about this size, which stay in the processor's cache.
PIECE_BYTES = 2 << 20


class TransportError(Exception):
    """A read failed. Any part of its target regions may have been written."""


class Region(NamedTuple):
    source: int  # An offset in the exported memory.
    target: int  # An offset in the reader's memory.
    size: int


class Memory(ABC):
    """Bytes that transports read and write, from any thread. It lives as long as its replica."""

    size: int
    host: Bytes | None = None  # The bytes themselves, if they lie in this process's RAM,
    device: Tensor | None = None  # or on its GPU. Otherwise only `read` and `write` reach them.
    alignment = 1  # `read` and `write` take only offsets and sizes that are multiples of this.

    @abstractmethod
    def read(self, offset: int, size: int) -> Bytes:
        """A region's bytes on the host. The result may be a view of the memory itself."""

    @abstractmethod
    def write(self, offset: int, data: Bytes) -> None:
        """Fills a region. It has finished with `data` when it returns."""


class HostMemory(Memory):
    host: Bytes

    def __init__(self, array: Bytes) -> None:
        self.host = array
        self.size = len(array)

    def read(self, offset: int, size: int) -> Bytes:
        return self.host[offset : offset + size]

    def write(self, offset: int, data: Bytes) -> None:
        self.host[offset : offset + len(data)] = data


class Connection(Protocol):
    """A way to read one exported memory into one local memory. One thread uses it at a time."""

    def read(self, regions: Sequence[Region]) -> None:
        """Blocks until the regions are copied. Once it returns or raises, it writes no more."""

    def abort(self) -> None:
        """Makes a `read` on another thread fail soon."""

    def close(self) -> None: ...


class Transport(Protocol):
    """Each method may block, and may raise anything if the transport does not work here."""

    name: str

    def export(self, memory: Memory) -> bytes | None:
        """What a reader needs besides the offer's key; None if it cannot serve such memory."""

    def connect(self, offer: MemoryOffer, target: Memory) -> Connection | None:
        """None if it does not apply to this pair, as shared memory does not across hosts."""

    def close(self) -> None: ...


def piece_bytes(offer: MemoryOffer, target: Memory, about: int = PIECE_BYTES) -> int:
    """A size of piece that suits both ends."""
    alignment = max(offer.alignment, target.alignment)
    return max(1, about // alignment) * alignment


def pieces(regions: Iterable[Region], most: int) -> Iterator[Region]:
    for source, target, size in regions:
        for at in range(0, size, most):
            yield Region(source + at, target + at, min(most, size - at))


def page_runs(pairs: Iterable[tuple[int, int]], page_bytes: int) -> list[Region]:
    """Joins pages that follow each other at both ends, given as (source, target), into regions."""
    runs: list[list[int]] = []
    for source, target in pairs:
        if runs and source - runs[-1][0] == target - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([source, target, 1])
    return [Region(*(pages * page_bytes for pages in run)) for run in runs]
