"""The embeddings that an LM replica holds. To the scheduler they are opaque values."""

from collections import OrderedDict
from typing import Any

from triptych.runners.request import Unit


class EncoderCache:
    """Room is reserved by pinning, before an embedding is pulled. Sizes are in tokens."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size, self.pinned_size = capacity, 0, 0
        self.embeddings: dict[bytes, Any] = {}
        self._pins: dict[bytes, int] = {}
        self._sizes: dict[bytes, int] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # Oldest first.

    def __contains__(self, mm_hash: bytes) -> bool:
        """Whether it has room reserved, with or without its embedding."""
        return mm_hash in self._sizes

    def pin(self, unit: Unit, force: bool = False) -> bool:
        """False if there is no room. A unit larger than the cache may have it to itself."""
        key = unit.mm_hash
        if key not in self:
            size = unit.rows
            if self.pinned_size and self.pinned_size + size > self.capacity and not force:
                return False
            while self._idle and self.size + size > self.capacity:
                self._drop(self._idle.popitem(last=False)[0])
            self._sizes[key] = size
            self.size += size
        if key not in self._pins:
            self._idle.pop(key, None)
            self.pinned_size += self._sizes[key]
        self._pins[key] = self._pins.get(key, 0) + 1
        return True

    def unpin(self, unit: Unit) -> None:
        key = unit.mm_hash
        self._pins[key] -= 1
        if not self._pins[key]:
            del self._pins[key]
            self.pinned_size -= self._sizes[key]
            if key in self.embeddings:
                self._idle[key] = None
            else:
                self._drop(key)

    def put(self, mm_hash: bytes, embedding: Any) -> None:
        """Ignored if its room has been given up meanwhile."""
        if mm_hash in self:
            self.embeddings.setdefault(mm_hash, embedding)

    def _drop(self, key: bytes) -> None:
        self.size -= self._sizes.pop(key)
        self.embeddings.pop(key, None)
