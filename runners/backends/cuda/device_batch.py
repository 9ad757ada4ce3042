"""A PagedBatch's copy on the device, at addresses that never change."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from triptych.runners.backends.interface import Kernels
from triptych.runners.backends.paged_batch import PagedBatch

# A row of padding, by PagedBatch.by_row: it stores nothing, sees nothing and has no slot.
PADDING = np.array([-1, 0, 0, 0, -1], np.int32)[:, None]
# Where each array begins in a copy's memory, in units of its row capacity. `by_row` is first.
TILES, RUNS, TABLES = 5, 7, 9

Integers = NDArray[np.int32]


class _DeviceCopy:
    """The memory that all of one batch's DeviceBatches share, and what it holds at present."""

    def __init__(self, batch: PagedBatch, kernels: Kernels) -> None:
        self.capacity = rows = -(-batch.by_row.shape[1] // 4) * 4  # Triton likes 16-byte alignment.
        size = TABLES * rows + max(1, len(batch.block_tables))
        self.memory = kernels.buffer(size, dtype=torch.int32)
        self.places = np.arange(TABLES * rows, dtype=np.int32).reshape(TABLES, rows)
        self.table_changes = batch.watch()
        self.by_row = b""
        self.layout: object = None  # All that the tiles and runs were worked out from.
        self.counts = 0, 0  # Of tiles and of runs.
        self.row_places = self.places[0, :0]  # The places of `by_row`, as padded.


_copies: WeakKeyDictionary[PagedBatch, _DeviceCopy] = WeakKeyDictionary()


class DeviceBatch:
    """The batch that Triton kernels read, padded to the size of a CUDA graph.

    `runs` has a first row and a count of rows for each sequence. `tiles` has the same pairs, for
    the pieces of at most `tile_rows` rows that attention cuts the sequences into. Programs that
    read the same PagedBatch share these tensors, so each must call `upload` before it runs.
    """

    def __init__(self, batch: PagedBatch, kernels: Kernels) -> None:
        if batch not in _copies:
            _copies[batch] = _DeviceCopy(batch, kernels)
        self._batch, self._kernels, self._copy = batch, kernels, _copies[batch]
        edges = [first * self._copy.capacity for first in (TILES, RUNS, TABLES)]
        by_row, self.tiles, self.runs, self.tables = self._copy.memory.tensor_split(edges)
        self.positions, self.table_starts, self.visible, self.skipped, self.slots = by_row.chunk(5)
        self.tile_rows = 1  # The most rows that one program of attention takes.
        self.tile_count = self.run_count = 0
        self.decode_only = False  # Whether each row is a sequence of its own.

    def upload(self, rows: int, padded: int) -> None:
        """Brings the device's copy up to date without waiting, padded from `rows` up to `padded`.
        Whatever has changed goes in one transfer, as pairs of a place and a value."""
        batch, copy = self._batch, self._copy
        ends = [span.stop for span, _ in batch.sequences if span.stop <= rows]
        self.decode_only, layout = len(ends) == rows, (ends, rows, padded, self.tile_rows)
        by_row = batch.by_row[:, :rows]
        if padded > rows:
            by_row = np.concatenate([by_row, PADDING.repeat(padded - rows, 1)], 1)

        places: list[Integers] = []
        values: list[Integers] = []
        counts, row_places = copy.counts, copy.row_places
        if layout != copy.layout:
            tiles, runs = self._tiles_and_runs(ends, range(rows, padded))
            counts = len(tiles) // 2, len(runs) // 2
            row_places = copy.places[:TILES, :padded].ravel()
            places += (
                copy.places[TILES:].ravel()[: len(tiles)],
                copy.places[RUNS:].ravel()[: len(runs)],
            )
            values += tiles, runs
        if (row_bytes := by_row.tobytes()) != copy.by_row:
            places.append(row_places)
            values.append(np.frombuffer(row_bytes, np.int32))
        tables = copy.places.size
        for span in copy.table_changes:
            places.append(np.arange(tables + span.start, tables + span.stop, dtype=np.int32))
            values.append(batch.block_tables[span])
        if places:
            pairs = torch.from_numpy(np.concatenate(places + values).reshape(2, -1))
            where, what = self._kernels.upload(pairs).unbind()
            copy.memory.index_put_((where,), what)
        # Last, so that an upload which fails is made again in full.
        copy.by_row, copy.layout, copy.counts, copy.row_places = (
            row_bytes,
            layout,
            counts,
            row_places,
        )
        copy.table_changes.clear()
        self.tile_count, self.run_count = counts

    def _tiles_and_runs(self, ends: list[int], padding: range) -> tuple[Integers, Integers]:
        spans = [*zip([0, *ends], ends, strict=False), *((row, row + 1) for row in padding)]
        step = self.tile_rows
        tiles = [(a, min(step, end - a)) for start, end in spans for a in range(start, end, step)]
        runs = [(start, end - start) for start, end in spans]
        return np.array(tiles, np.int32).ravel(), np.array(runs, np.int32).ravel()
