"""The layout of paged KV, and of a batch's place in it."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych.runners.kernels.memory import lazy_zeros
from triptych.runners.request import BLOCK_TOKENS, blocks_for


def padded_dim(head_dim: int) -> int:
    """A head's width in a page: a whole number of the widest vectors."""
    return -(-head_dim // 16) * 16


def split_pages(pages: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """Views pages [..., 2, page] as keys and values, each [..., BLOCK_TOKENS, head_dim]."""
    keys = torch.unflatten(pages[..., 0, :], -1, (-1, BLOCK_TOKENS)).transpose(-1, -2)
    values = torch.unflatten(pages[..., 1, :], -1, (BLOCK_TOKENS, -1))
    return keys[..., :head_dim], values[..., :head_dim]


class PagedKv:
    """A block's layers lie together, so memory is touched only as blocks come into use."""

    def __init__(self, blocks: int, layers: int, kv_heads: int, head_dim: int) -> None:
        self.pages = lazy_zeros(blocks, *self._block_shape(layers, kv_heads, head_dim))
        self._halves = split_pages(self.pages, head_dim)

    @staticmethod
    def _block_shape(layers: int, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return layers, kv_heads, 2, BLOCK_TOKENS * padded_dim(head_dim)

    @classmethod
    def block_bytes(cls, layers: int, kv_heads: int, head_dim: int) -> int:
        return 4 * math.prod(cls._block_shape(layers, kv_heads, head_dim))

    def read(self, block: int, tokens: int) -> Tensor:
        """Copies a block's first tokens as [layers, 2, tokens, kv_heads, head_dim]."""
        halves = [half[block, :, :, :tokens].transpose(1, 2) for half in self._halves]
        return torch.stack(halves, dim=1)

    def write(self, block: int, kv: Tensor) -> None:
        """The reverse of read."""
        for half, source in zip(self._halves, kv.unbind(1), strict=True):
            target = half[block, :, :, : source.shape[1]].transpose(1, 2)
            if target.shape != source.shape:
                raise ValueError(f"KV of shape {tuple(kv.shape)} does not fit this model")
            target.copy_(source)


class PagedBatch:
    """Each row's position and block table, in buffers whose addresses never change."""

    def __init__(self, max_rows: int, max_table_entries: int) -> None:
        self.positions = np.zeros(max_rows, np.int32)
        self.table_starts = np.zeros(max_rows, np.int32)
        self.block_tables = np.zeros(max_table_entries, np.int32)
        self.sequences: list[tuple[slice, slice]] = []  # Each one's rows and table entries.

    def fill(self, sequences: Iterable[tuple[int, int, Sequence[int]]]) -> int:
        """Takes each sequence's start, end and block table. Returns the number of rows."""
        self.sequences.clear()
        row = entry = 0
        for start, end, table in sequences:
            blocks = blocks_for(end)
            rows, entries = slice(row, row + end - start), slice(entry, entry + blocks)
            self.positions[rows] = range(start, end)
            self.table_starts[rows] = entry
            self.block_tables[entries] = table[:blocks]
            self.sequences.append((rows, entries))
            row, entry = rows.stop, entries.stop
        return row
