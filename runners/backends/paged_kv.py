"""The layout of paged KV, and of a batch's place in it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych.runners.backends.memory import lazy_zeros
from triptych.runners.interface.request import BLOCK_TOKENS, blocks_for


def padded_dim(head_dim: int) -> int:
    """A head's width in a page: a whole number of the widest vectors."""
    return -(-head_dim // 16) * 16


def split_pages(pages: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """Views pages [..., 2, page] as keys and values, each [..., BLOCK_TOKENS, head_dim]."""
    keys = torch.unflatten(pages[..., 0, :], -1, (-1, BLOCK_TOKENS)).transpose(-1, -2)
    values = torch.unflatten(pages[..., 1, :], -1, (BLOCK_TOKENS, -1))
    return keys[..., :head_dim], values[..., :head_dim]


class PagedKv:
    """The KV cache. A block's layers lie together, so only blocks in use take memory."""

    def __init__(
        self,
        blocks: int,
        layers: int,
        kv_heads: int,
        head_dim: int,
        zeros: Callable[..., Tensor] = lazy_zeros,
    ) -> None:
        self.pages = zeros(blocks, layers, kv_heads, 2, BLOCK_TOKENS * padded_dim(head_dim))
        self._halves = split_pages(self.pages, head_dim)

    @staticmethod
    def block_values(layers: int, kv_heads: int, head_dim: int) -> int:
        return layers * kv_heads * 2 * BLOCK_TOKENS * padded_dim(head_dim)

    def cross_pages(self, layer: int) -> Tensor:
        """Returns the pages of one cross-attention layer.

        A block that holds media has its layers' pages dealt out to the cross-attention layers. So
        a table counts pages, not blocks: those of the first such layer.
        """
        return self.pages.flatten(0, 1)[layer:]

    def read(self, block: int, tokens: int) -> Tensor:
        """Copies a block's first tokens as [layers, 2, tokens, kv_heads, head_dim]."""
        halves = [half[block, :, :, :tokens].transpose(1, 2) for half in self._halves]
        return torch.stack(halves, dim=1).cpu()

    def write(self, block: int, kv: Tensor) -> None:
        """Stores KV in the shape that `read` returns. Raises ValueError if it does not fit."""
        for half, source in zip(self._halves, kv.unbind(1), strict=True):
            target = half[block, :, :, : source.shape[1]].transpose(1, 2)
            if target.shape != source.shape:
                raise ValueError(f"KV of shape {tuple(kv.shape)} does not fit this model")
            target.copy_(source)


class Segment(NamedTuple):
    """Adjacent rows that see the same keys, or that see their own sequence causally."""

    start: int  # The position of the first row, where its key is stored.
    end: int
    table: Sequence[int]
    sees: range | None = None  # Positions in the table; None for causal attention.


class PagedBatch:
    """Each row's position and block table, in buffers whose addresses never change."""

    def __init__(self, max_rows: int, max_table_entries: int) -> None:
        self.by_row = np.zeros((5, max_rows), np.int32)
        # A row attends to its table's keys from `skipped` up to `visible`. Its recurrent state is
        # in the slot that `slots` names.
        self.positions, self.table_starts, self.visible, self.skipped, self.slots = self.by_row
        self.block_tables = np.zeros(max_table_entries, np.int32)
        self.sequences: list[tuple[slice, slice]] = []  # Each segment's rows and table entries.

    def fill(self, segments: Iterable[Segment]) -> int:
        """Lays the segments out as consecutive rows, and returns the number of rows."""
        self.sequences.clear()
        row = entry = 0
        for start, end, table, sees in segments:
            rows = slice(row, row + end - start)
            self.positions[rows] = range(start, end)
            self.table_starts[rows] = entry
            if sees is None:
                table = table[: blocks_for(end)]
                self.visible[rows] = range(start + 1, end + 1)
            else:
                first, self.skipped[rows] = divmod(sees.start, BLOCK_TOKENS)
                # At least one entry, since segments are told apart by their tables' starts.
                table = table[first:] or [0]
                self.visible[rows] = sees.stop - first * BLOCK_TOKENS
            entries = slice(entry, entry + len(table))
            self.block_tables[entries] = table
            self.sequences.append((rows, entries))
            row, entry = rows.stop, entries.stop
        return row
