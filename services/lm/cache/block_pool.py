"""Which KV blocks are in use, cached or free."""

import itertools
import secrets
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from triptych.connectors.kv.interface import PageName


@cache
def _stamps() -> Iterator[int]:
    """The start is random, so that a restarted replica does not repeat a stamp that a peer still
    has. It is not drawn at import, since replicas may be forked from one process after that."""
    return itertools.count(1 + secrets.randbits(62))


@dataclass(slots=True, eq=False)
class CachedPage:
    """A lease on a cached block that never delays its eviction. Any thread may read the block, and
    what it has read is valid if `is_evicted` is still false afterwards."""

    name: PageName
    block: int
    background: bool
    stamp: int = field(default_factory=lambda: next(_stamps()))  # Names this lease to peers.
    is_evicted: bool = False


class BlockPool:
    """Reference-counted blocks. A cached one outlives its users, until it must be evicted.

    Cached blocks that only background work has used are evicted before all others.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # A stack, so that memory which was touched before is used again first.
        self._free_blocks = list(reversed(range(capacity)))
        self._ref_counts: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Cached and unused, oldest first.
        self._evictable_background: OrderedDict[int, None] = OrderedDict()
        self._background: set[int] = set()  # The cached blocks that no live sequence has used.
        self._blocks: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self.has: Callable[[bytes], bool] = self._blocks.__contains__
        self._place = 0
        self._on_change: Callable[[CachedPage], object] | None = None
        self._pages: dict[int, CachedPage] = {}

    def watch(self, place: int, on_change: Callable[[CachedPage], object]) -> None:
        """From now on, reports each block as it is cached, and again as it is evicted."""
        self._place = place
        self._on_change = on_change

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    @property
    def cached(self) -> int:
        return len(self._evictable) + len(self._evictable_background)

    @property
    def available(self) -> int:
        return self.capacity - self.used

    def ref_count(self, block: int) -> int:
        return self._ref_counts.get(block, 0)

    def unshared(self, table: Sequence[int]) -> int:
        """How many blocks would become available if this block table were freed."""
        return sum(self._ref_counts[block] == 1 for block in table)

    def in_use(self, hashes: Sequence[bytes]) -> int:
        """How many of the leading hashes have a block in use, which costs nothing to share."""
        lacking = (
            i
            for i, block_hash in enumerate(hashes)
            if self._blocks.get(block_hash) not in self._ref_counts
        )
        return next(lacking, len(hashes))

    def find(self, block_hash: bytes) -> int | None:
        return self._blocks.get(block_hash)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks of these hashes, up to the first miss."""
        return [self._blocks[block_hash] for block_hash in itertools.takewhile(self.has, hashes)]

    def touch(self, block: int, background: bool = False) -> None:
        """Adds a reference to a block from `find`."""
        self._eviction_queue(block).pop(block, None)
        if not background:
            self._background.discard(block)
        self._ref_counts[block] = self.ref_count(block) + 1

    def allocate(self) -> int:
        """Takes a free block, or else evicts the oldest cached one. One must be available."""
        if self._free_blocks:
            block = self._free_blocks.pop()
        else:
            block, _ = (self._evictable_background or self._evictable).popitem(last=False)
            self._background.discard(block)
            del self._blocks[self._hashes.pop(block)]
            if self._on_change:
                page = self._pages.pop(block)
                page.is_evicted = True
                self._on_change(page)
        self._ref_counts[block] = 1
        return block

    def cache(self, block: int, block_hash: bytes, background: bool = False) -> None:
        """Enters a full block in the prefix cache, unless that has one with this hash.
        The block must never be written again."""
        cached = self._blocks.get(block_hash)
        if cached is None:
            self._blocks[block_hash] = block
            self._hashes[block] = block_hash
            if background:
                self._background.add(block)
            if self._on_change:
                self._pages[block] = CachedPage((self._place, block_hash), block, background)
                self._on_change(self._pages[block])
        elif cached in self._background and not background:
            self.refresh(cached)

    def refresh(self, block: int, background: bool = False) -> None:
        """Counts a use of a cached block, which delays its eviction."""
        self.touch(block, background)
        self.free([block])

    def _eviction_queue(self, block: int) -> OrderedDict[int, None]:
        return self._evictable_background if block in self._background else self._evictable

    def free(self, table: Sequence[int]) -> None:
        # Backwards, so that a prefix's tail is evicted before its head.
        for block in reversed(table):
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                if block in self._hashes:
                    self._eviction_queue(block)[block] = None
                else:
                    self._free_blocks.append(block)

    def audit(self, tables: Iterable[Sequence[int]]) -> None:
        """Asserts that the counts and lists agree with the block tables that exist."""
        assert self._ref_counts == Counter(block for table in tables for block in table)
        evictable = [*self._evictable, *self._evictable_background]
        assert sorted([*self._free_blocks, *evictable, *self._ref_counts]) == list(
            range(self.capacity)
        )
        assert self._blocks == {block_hash: block for block, block_hash in self._hashes.items()}
        assert set(evictable) == self._hashes.keys() - self._ref_counts.keys()
        assert self._evictable_background.keys() == self._background - self._ref_counts.keys()
