"""A batch's place in paged KV: each row's position, block table and visible keys."""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from triptych.runners.interface.request import BLOCK_TOKENS, blocks_for


class Segment(NamedTuple):
    """Adjacent rows that see the same keys, or that see their own sequence causally."""

    start: int  # The position of the first row, where its key is stored.
    end: int
    table: Sequence[int]
    sees: range | None = None  # Positions in the table; None for causal attention.


class PagedBatch:
    """Each row's position and block table, in buffers whose addresses never change.

    `block_tables` outlasts a step. Whoever keeps a copy of it learns of changes through `watch`.
    """

    def __init__(self, max_rows: int, max_table_entries: int) -> None:
        self.by_row = np.zeros((5, max_rows), np.int32)
        # A row attends to its table's keys from `skipped` up to `visible`. Its recurrent state is
        # in the slot that `slots` names.
        self.positions, self.table_starts, self.visible, self.skipped, self.slots = self.by_row
        self.block_tables = np.zeros(max_table_entries, np.int32)
        self.sequences: list[tuple[slice, slice]] = []  # Each segment's rows and table entries.
        self._watchers: list[list[slice]] = []
        self._written = 0  # No entry from this one on has ever been written.
        # The tuples that the last `fill` wrote, by their place and by the part that it took.
        self._tuples: dict[tuple[int, int, int], Sequence[int]] = {}

    def watch(self) -> list[slice]:
        """Returns a list that gets each span of `block_tables` that has been or will be written.
        The caller empties it as it catches up."""
        self._watchers.append(changes := [slice(0, self._written)])
        return changes

    def write_table(
        self, first: int, entries: "Sequence[int] | np.typing.NDArray[np.int32]"
    ) -> None:
        span = slice(first, first + len(entries))
        self.block_tables[span] = entries
        if span.stop > self._written:
            self._written = span.stop
        for changes in self._watchers:
            changes.append(span)

    def fill(self, segments: Iterable[Segment]) -> int:
        """Lays the segments out as consecutive rows, and their tables end to end. Returns the
        number of rows. A table that is a tuple is not written again while it keeps its place."""
        self.sequences.clear()
        before = self._tuples
        self._tuples = {}
        entry = 0
        # Lists first, since writing a slice of an array costs as much as a whole decoding row.
        positions, table_starts, visible, skipped = (list[int]() for _ in range(4))
        for start, end, table, sees in segments:
            row = len(positions)
            count = end - start
            positions += range(start, end)
            table_starts += [entry] * count
            if sees is None:
                first = 0
                last = min(len(table), blocks_for(end))
                visible += range(start + 1, end + 1)
                skipped += [0] * count
            else:
                first, offset = divmod(sees.start, BLOCK_TOKENS)
                last = len(table)
                visible += [sees.stop - first * BLOCK_TOKENS] * count
                skipped += [offset] * count
            # At least one entry, since segments are told apart by their tables' starts.
            if before.get((entry, first, last)) is not table:
                self.write_table(entry, table[first:last] or [0])
            if isinstance(table, tuple):
                self._tuples[entry, first, last] = table
            entries = slice(entry, entry + max(1, last - first))
            entry = entries.stop
            self.sequences.append((slice(row, row + count), entries))
        self.by_row[:4, : len(positions)] = positions, table_starts, visible, skipped
        return len(positions)

    def fill_causal(self, starts: list[int], ends: list[int], table_starts: list[int]) -> int:
        """Like `fill`, for causal segments whose tables `write_table` has already put in place."""
        self.sequences = []
        rows = 0
        self._tuples.clear()
        for start, end, first in zip(starts, ends, table_starts, strict=True):
            entries = slice(first, first - (-end // BLOCK_TOKENS))
            self.sequences.append((slice(rows, rows + end - start), entries))
            rows += end - start
        if rows == len(starts):
            self.positions[:rows] = starts
            self.table_starts[:rows] = table_starts
        else:
            for start, (span, entries) in zip(starts, self.sequences, strict=True):
                self.positions[span] = np.arange(start, start + span.stop - span.start)
                self.table_starts[span] = entries.start
        self.visible[:rows] = self.positions[:rows] + 1
        self.skipped[:rows] = 0
        return rows

    def advance(self) -> None:
        """Moves each row on by one position, in a batch of one causal row a sequence. The tables
        must already have any block that a row enters."""
        rows = len(self.sequences)
        positions = self.positions[:rows]
        positions += 1
        self.visible[:rows] = positions + 1
        for row in (positions % BLOCK_TOKENS == 0).nonzero()[0].tolist():
            span, entries = self.sequences[row]
            self.sequences[row] = span, slice(entries.start, entries.stop + 1)


class PickedBatch(PagedBatch):
    """Some rows of another batch. It shares that one's block tables, so no copy can watch them."""

    def __init__(self, source: PagedBatch, max_rows: int) -> None:
        super().__init__(max_rows, 0)
        self._source = source
        self.block_tables = source.block_tables

    def pick(self, rows: Sequence[int]) -> None:
        """Takes these rows of the source, which ascend."""
        self.by_row[:, : len(rows)] = self._source.by_row[:, rows]
        self.sequences = []
        for span, entries in self._source.sequences:
            own = slice(bisect.bisect_left(rows, span.start), bisect.bisect_left(rows, span.stop))
            if own.start < own.stop:
                self.sequences.append((own, entries))
