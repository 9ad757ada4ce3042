"""The units that an encoder has decoded and holds, for its own tower or another encoder's."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from triptych.connectors.transports.interface import Bytes, Memory, Region, TransportError
from triptych.connectors.transports.selection import Transports
from triptych.protos.internal import encoder_pb2
from triptych.runners.interface.media import UnitData

SLOT_BYTES = 1 << 32  # No unit is this large.


@dataclass(eq=False)
class Holding:
    """The units of one Decode call."""

    slots: list[int] = field(default_factory=list)
    is_complete: bool = False
    evicted: asyncio.Event = field(default_factory=asyncio.Event)


class HeldUnits(Memory):
    """Shows each unit to the transports in a slot of its own, where it lies, with no copy.

    No slot is used twice. So a read of a unit that has been dropped fails, and gets no other's.
    """

    size = 1 << 63

    def __init__(self, transports: Transports) -> None:
        self.bytes = 0
        self._transports = transports
        self._slots: dict[int, Bytes] = {}
        self._numbers = itertools.count()
        self._holdings: dict[Holding, None] = {}  # Oldest first.
        self.offer = transports.export(self)

    def read(self, offset: int, size: int) -> Bytes:
        slot, start = divmod(offset, SLOT_BYTES)
        if (values := self._slots.get(slot)) is None or start + size > len(values):
            raise TransportError("the unit is no longer held")
        return values[start : start + size]

    def write(self, offset: int, data: Bytes) -> None:
        self.read(offset, len(data))[:] = data

    @contextlib.contextmanager
    def holding(self) -> Iterator[Holding]:
        holding = Holding()
        self._holdings[holding] = None
        try:
            yield holding
        finally:
            self._drop(holding)

    def add(self, holding: Holding, unit: UnitData) -> int:
        """Returns the unit's offset."""
        slot = next(self._numbers)
        self._slots[slot] = np.frombuffer(unit.data, np.uint8)
        self.bytes += len(unit.data)
        holding.slots.append(slot)
        return slot * SLOT_BYTES

    def shrink_to(self, max_bytes: float) -> None:
        """Evicts the oldest files that are fully decoded. Their gateways can send them again."""
        while self.bytes > max_bytes:
            if not (oldest := next((h for h in self._holdings if h.is_complete), None)):
                return
            self._drop(oldest)
            oldest.evicted.set()

    def _drop(self, holding: Holding) -> None:
        self._holdings.pop(holding, None)
        while holding.slots:
            self.bytes -= len(self._slots.pop(holding.slots.pop()))

    async def get(self, unit: encoder_pb2.Unit) -> UnitData:
        """Returns a unit from its message, from here or from a peer. Raises TransportError."""
        shape = tuple(unit.shape)
        if not unit.HasField("memory"):
            return UnitData(unit.data, shape)
        size = math.prod(shape)
        if unit.memory.key == self.offer.key:
            return UnitData(self.read(unit.offset, size).data, shape)
        copy = UnitData(np.empty(size, np.uint8).data, shape)
        with self.holding() as holding:
            region = Region(unit.offset, self.add(holding, copy), size)
            await self._transports.read(unit.memory, self, [region], "unit")
        return copy
