"""A PagedBatch's copy on the device, at addresses that never change."""

import numpy as np
import torch
from torch import Tensor

from triptych.runners.backends.interface import Kernels
from triptych.runners.backends.paged_kv import PagedBatch

# A row of padding, by PagedBatch.by_row: it stores nothing, sees nothing and has no slot.
PADDING = np.array([-1, 0, 0, 0, -1], np.int32)[:, None]


class DeviceBatch:
    """The batch that Triton kernels read, padded to the size of a CUDA graph.

    `runs` has a first row and a count of rows for each sequence. `tiles` has the same pairs, for
    the pieces of at most `tile_rows` rows that attention cuts the sequences into.
    """

    def __init__(self, batch: PagedBatch, kernels: Kernels) -> None:
        self._batch, self._kernels, rows = batch, kernels, batch.by_row.shape[1]
        self._arrays = kernels.buffer(rows * 9, dtype=torch.int32)
        by_row, self.tiles, self.runs = torch.split(self._arrays, [5 * rows, 2 * rows, 2 * rows])
        self.positions, self.table_starts, self.visible, self.skipped, self.slots = by_row.chunk(5)
        self.tables = kernels.buffer(max(1, len(batch.block_tables)), dtype=torch.int32)
        self.tile_rows = 1  # The most rows that one program of attention takes.
        self.tile_count = self.run_count = 0
        self.decode_only = False  # Whether each row is a sequence of its own.

    def upload(self, rows: int, padded: int) -> None:
        """Copies the batch to the device without waiting, padded from `rows` up to `padded`."""
        batch, max_rows = self._batch, self._batch.by_row.shape[1]
        spans = [(span.start, span.stop) for span, _ in batch.sequences if span.stop <= rows]
        self.decode_only = len(spans) == rows
        spans += [(row, row + 1) for row in range(rows, padded)]
        step = self.tile_rows
        tiles = [(a, min(step, end - a)) for start, end in spans for a in range(start, end, step)]
        self.tile_count, self.run_count = len(tiles), len(spans)

        arrays = np.zeros((9, max_rows), np.int32)
        arrays[:5, :rows], arrays[:5, rows:padded] = batch.by_row[:, :rows], PADDING
        arrays[5:7].flat[: 2 * len(tiles)] = np.ravel(tiles)
        arrays[7:9].flat[: 2 * len(spans)] = np.ravel([(a, end - a) for a, end in spans])
        self._copy(arrays.ravel(), self._arrays)
        if rows:
            self._copy(batch.block_tables[: batch.sequences[-1][1].stop], self.tables)

    def _copy(self, array: "np.typing.NDArray[np.int32]", target: Tensor) -> None:
        target[: len(array)] = self._kernels.upload(torch.from_numpy(array))
