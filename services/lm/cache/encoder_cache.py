"""The embeddings that an LM replica holds. Here they are opaque values."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from triptych.runners.interface.request import Unit
from triptych.services.lm.sequence import Sequence

# How many units ahead a sequence asks for: enough to keep a large encoder pool busy.
WINDOW_UNITS = 32


class EncoderCache:
    """Embeddings by mm_hash. Pinning a unit reserves its space before its embedding is pulled,
    and keeps it from eviction. Sizes are in tokens."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size, self.pinned_size = capacity, 0, 0
        self.embeddings: dict[bytes, Any] = {}
        self._pins: dict[bytes, int] = {}
        self._sizes: dict[bytes, int] = {}
        self._evictable: OrderedDict[bytes, None] = OrderedDict()  # Oldest first.

    def __contains__(self, mm_hash: bytes) -> bool:
        """Whether a unit has space reserved, with or without its embedding."""
        return mm_hash in self._sizes

    def pin_ahead(self, running: Iterable[Sequence]) -> Iterator[tuple[Sequence, list[Unit]]]:
        """Pins each sequence's next units, and yields those whose embeddings must be fetched."""
        full = False  # Once a sequence finds no space, younger ones must not take what comes free.
        for sequence in running:
            needed = []
            while sequence.unpinned:
                unit = sequence.unpinned[0]
                # Units that share a span are of use only together, so they are pinned together.
                joined = bool(sequence.pinned) and sequence.pinned[-1].start == unit.start
                joined = joined and not sequence.cross_blocks
                if len(sequence.pinned) >= WINDOW_UNITS and not joined:
                    break
                shut_out = full and not joined and unit.mm_hash not in self
                if shut_out or not self._pin(unit, force=joined):
                    full = True
                    break
                sequence.pinned.append(sequence.unpinned.popleft())
                if unit.mm_hash not in self.embeddings:
                    needed.append(unit)
            if needed:
                yield sequence, needed

    def ready_tokens(self, sequence: Sequence) -> int:
        """How many tokens a sequence can compute before it meets a unit that is not here."""
        if sequence.cross_blocks and (sequence.pinned or sequence.unpinned):
            return 0
        for unit in sequence.pinned:
            if unit.mm_hash not in self.embeddings:
                return max(0, unit.start - sequence.num_computed_tokens)
        if sequence.unpinned:
            return max(0, sequence.unpinned[0].start - sequence.num_computed_tokens)
        return sequence.remaining

    def next_cross_attention_input(self, sequence: Sequence) -> range:
        """The index of the next unit to turn into cross-attention KV, if its embedding is here."""
        pinned = sequence.pinned
        if not (sequence.cross_blocks and pinned and pinned[0].mm_hash in self.embeddings):
            return range(0)
        first = len(sequence.units) - len(pinned) - len(sequence.unpinned)
        return range(first, first + 1)

    def _pin(self, unit: Unit, force: bool) -> bool:
        """Reserves a unit's space; False if none is left. A unit larger than the cache may
        have it to itself."""
        mm_hash = unit.mm_hash
        if mm_hash not in self:
            size = unit.rows
            if self.pinned_size and self.pinned_size + size > self.capacity and not force:
                return False
            while self._evictable and self.size + size > self.capacity:
                self._drop(self._evictable.popitem(last=False)[0])
            self._sizes[mm_hash] = size
            self.size += size
        if mm_hash not in self._pins:
            self._evictable.pop(mm_hash, None)
            self.pinned_size += self._sizes[mm_hash]
        self._pins[mm_hash] = self._pins.get(mm_hash, 0) + 1
        return True

    def unpin(self, unit: Unit) -> None:
        mm_hash = unit.mm_hash
        self._pins[mm_hash] -= 1
        if not self._pins[mm_hash]:
            del self._pins[mm_hash]
            self.pinned_size -= self._sizes[mm_hash]
            if mm_hash in self.embeddings:
                self._evictable[mm_hash] = None
            else:
                self._drop(mm_hash)

    def put(self, mm_hash: bytes, embedding: Any) -> None:
        """Stores a pinned unit's embedding. Ignored if the unit has been dropped meanwhile."""
        if mm_hash in self:
            self.embeddings.setdefault(mm_hash, embedding)

    def _drop(self, mm_hash: bytes) -> None:
        self.size -= self._sizes.pop(mm_hash)
        self.embeddings.pop(mm_hash, None)
