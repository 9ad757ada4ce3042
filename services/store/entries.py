"""The store's entries, in bounded memory. The least recently used go first."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from triptych.connectors.transports.arena import Arena


@dataclass
class Entry:
    pages: list[int]
    size: int
    references: int = 1  # The table's or its writer's, and one for each reader.


class EntryTable:
    """Entries by mm_hash. An evicted entry keeps its pages until its last reader has finished."""

    def __init__(self, max_bytes: int) -> None:
        self.arena = Arena(max_bytes)
        self.bytes = self.evictions = 0
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def use(self, mm_hash: bytes) -> Entry | None:
        if mm_hash in self._entries:
            self._entries.move_to_end(mm_hash)
        return self._entries.get(mm_hash)

    @contextlib.contextmanager
    def reading(self, entry: Entry) -> Iterator[None]:
        entry.references += 1
        try:
            yield
        finally:
            self._release(entry)

    @contextlib.contextmanager
    def writing(self, mm_hash: bytes, size: int) -> Iterator[list[int]]:
        """Yields pages to fill, which become the entry unless the block raises. Raises MemoryError
        if entries in transit leave no space."""
        while (pages := self.arena.allocate(size)) is None:
            if not self._entries:
                raise MemoryError
            self._remove(next(iter(self._entries)))
            self.evictions += 1
        try:
            yield pages
        except BaseException:
            self.arena.free(pages)
            raise
        self._remove(mm_hash)
        self._entries[mm_hash] = Entry(pages, size)
        self.bytes += size

    def _remove(self, mm_hash: bytes) -> None:
        if entry := self._entries.pop(mm_hash, None):
            self.bytes -= entry.size
            self._release(entry)

    def _release(self, entry: Entry) -> None:
        entry.references -= 1
        if not entry.references:
            self.arena.free(entry.pages)
