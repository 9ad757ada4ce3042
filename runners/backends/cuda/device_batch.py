"""A PagedBatch's copy on the device, at addresses that never change."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from triptych.runners.backends.interface import Kernels
from triptych.runners.backends.paged_batch import PagedBatch

# A row of padding, by PagedBatch.by_row: it stores nothing, sees nothing and has no slot.
PADDING = np.array([-1, 0, 0, 0, -1], np.int32)[:, None]
# Where each array begins in a copy's memory, in units of its row capacity. `by_row` is first.
RUNS = 5
TABLES = 7

Integers = NDArray[np.int32]


class _DeviceCopy:
    """The memory that all of one batch's DeviceBatches share, and what it holds at present."""

    def __init__(self, batch: PagedBatch, kernels: Kernels) -> None:
        self.capacity = rows = -(-batch.by_row.shape[1] // 4) * 4  # Triton likes 16-byte alignment.
        size = TABLES * rows + max(1, len(batch.block_tables))
        self.memory = kernels.buffer(size, dtype=torch.int32)
        self.places = np.arange(TABLES * rows, dtype=np.int32).reshape(TABLES, rows)
        self.table_places = np.arange(TABLES * rows, size, dtype=np.int32)
        self.table_changes = batch.watch()
        self.by_row = b""
        self.layout: object = None  # All that the runs were worked out from.
        self.row_places = self.places[0, :0]  # The places of `by_row`, as padded.


_copies: WeakKeyDictionary[PagedBatch, _DeviceCopy] = WeakKeyDictionary()


class DeviceBatch:
    """The batch that Triton kernels read, padded to the size of a CUDA graph.

    `runs` has a first row and a count of rows for each sequence. Programs that read the same
    PagedBatch share these tensors, so each must call `upload` before it runs.
    """

    def __init__(self, batch: PagedBatch, kernels: Kernels) -> None:
        if batch not in _copies:
            _copies[batch] = _DeviceCopy(batch, kernels)
        self._batch = batch
        self._kernels = kernels
        self._copy = _copies[batch]
        edges = [first * self._copy.capacity for first in (RUNS, TABLES)]
        by_row, self.runs, self.tables = self._copy.memory.tensor_split(edges)
        self.positions, self.table_starts, self.visible, self.skipped, self.slots = by_row.chunk(5)
        self.run_count = 0
        self.decode_only = False  # Whether each row is a sequence of its own.

    def upload(self, rows: int, padded: int) -> None:
        """Brings the device's copy up to date without waiting, padded from `rows` up to `padded`.
        Whatever has changed goes in one transfer, as pairs of a place and a value."""
        batch = self._batch
        copy = self._copy
        leading = batch.sequences[:rows]  # There are no rows while a graph is captured.
        self.decode_only = len(leading) == rows and (not rows or leading[-1][0].stop == rows)
        ends: Sequence[int] = range(1, rows + 1)
        if not self.decode_only:
            ends = [span.stop for span, _ in batch.sequences if span.stop <= rows]
        layout = ends, rows, padded
        by_row = batch.by_row[:, :rows]
        if padded > rows:
            by_row = np.concatenate([by_row, PADDING.repeat(padded - rows, 1)], 1)

        places: list[Integers] = []
        values: list[Integers] = []
        row_places = copy.row_places
        if layout != copy.layout:
            edges = np.array([0, *ends, *range(rows + 1, padded + 1)], np.int32)
            runs = np.stack([edges[:-1], np.diff(edges)], 1).ravel()
            row_places = copy.places[:RUNS, :padded].ravel()
            places.append(copy.places[RUNS:].ravel()[: len(runs)])
            values.append(runs)
        row_bytes = by_row.tobytes()
        if row_bytes != copy.by_row:
            places.append(row_places)
            values.append(np.frombuffer(row_bytes, np.int32))
        for span in copy.table_changes:
            places.append(copy.table_places[span])
            values.append(batch.block_tables[span])
        if places:
            pairs = torch.from_numpy(np.concatenate(places + values).reshape(2, -1))
            where, what = self._kernels.upload(pairs).unbind()
            copy.memory.index_put_((where,), what)
        # Last, so that an upload which fails is made again in full.
        copy.by_row = row_bytes
        copy.layout = layout
        copy.row_places = row_places
        copy.table_changes.clear()
        self.run_count = len(ends) + padded - rows
