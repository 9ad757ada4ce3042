"""Applies all of a step's adapters together, in two launches for each projection."""

from collections import defaultdict

import numpy as np
import torch
import triton
from torch import Tensor

from triptych.runners.backends.cuda.launches import block_size
from triptych.runners.backends.cuda.triton_kernels import lora as triton_kernels
from triptych.runners.backends.interface import Kernels, LoraSpans, LoraWeights

TILE_ROWS = 16  # As in the kernels.
INPUT_SPLITS = 8
COLUMNS = 128
MAX_FUSED_MODULES = 4  # A delta layer's input has the most.


class GpuAdapter(dict[int, list[Tensor]]):
    """Each adapted projection's `down` [rank, inputs] and `up` [rank, outputs], by its index.

    `directory` gives the kernels a row for every projection: the two addresses and the rank, or
    zeros. So any number of adapters of any ranks can share a step, and a graph.
    """

    def __init__(
        self, modules: LoraWeights, fused: dict[int, list[Tensor]], count: int, device: torch.device
    ) -> None:
        super().__init__({i: [a.contiguous(), b.T.contiguous()] for i, (a, b) in fused.items()})
        directory = np.zeros((count, 3), np.int64)
        for index, (down, up) in self.items():
            directory[index] = down.data_ptr(), up.data_ptr(), len(down)
        self.directory = torch.from_numpy(directory).to(device)
        # From the modules, so that ranks with different projections capture graphs in step.
        bound = MAX_FUSED_MODULES * max((len(down) for down, _ in modules.values()), default=0)
        self.max_rank = block_size(max(bound, int(directory[:, 2].max(initial=0))))


class LoraBatch:
    """A step's adapted rows, in a buffer of tiles whose address never changes.

    Its first row starts with the number of tiles. Each later row is a tile: the address of an
    adapter's directory, and TILE_ROWS rows that have that adapter, padded with -1.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._tiles = torch.empty(0)
        self.max_rows = self._rank = 0

    def prepare(self, spans: LoraSpans) -> int:
        """Uploads the tiles. Returns a bound on the ranks, which changes a graph; 0 if none."""
        self._rank = max((adapter.max_rank for _, adapter in spans), default=0)
        if not spans:
            return 0
        by_directory = defaultdict[int, list[int]](list)
        for span, adapter in spans:
            by_directory[adapter.directory.data_ptr()] += range(span.start, span.stop)
        entries = [0] * (1 + TILE_ROWS)
        for directory, rows in by_directory.items():
            rows += [-1] * (-len(rows) % TILE_ROWS)
            for start in range(0, len(rows), TILE_ROWS):
                entries += directory, *rows[start : start + TILE_ROWS]
                entries[0] += 1
        if not len(self._tiles):
            size = (1 + self.max_rows) * (1 + TILE_ROWS)
            self._tiles = self._kernels.buffer(size, dtype=torch.int64)
        self._tiles[: len(entries)] = self._kernels.integers(entries)
        return self._rank

    def apply(self, x: Tensor, y: Tensor, projection: int) -> None:
        """Adds each row's adapter to `y`, which is the projection's result for `x`."""
        if not (rank := self._rank):
            return
        rows, inputs = x.shape
        outputs = y.shape[1]
        programs = min(rows, triton.cdiv(rows, TILE_ROWS) + 3)
        splits = min(INPUT_SPLITS, triton.cdiv(inputs, 512))
        inner = x.new_empty(rows, splits, rank, dtype=torch.float32)
        triton_kernels.lora_shrink[programs, rank // 16, splits](
            x, inner, self._tiles, projection, inputs, rank, splits, 128
        )
        triton_kernels.lora_expand[programs, triton.cdiv(outputs, COLUMNS)](
            inner, y, self._tiles, projection, outputs, rank, splits, COLUMNS
        )
