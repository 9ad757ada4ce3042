"""The layout of paged KV, and of a batch's place in it."""

from collections.abc import Callable

import torch
from torch import Tensor

from triptych.runners.backends.memory import lazy_zeros
from triptych.runners.backends.paged_batch import PagedBatch as PagedBatch
from triptych.runners.backends.paged_batch import Segment as Segment
from triptych.runners.interface.request import BLOCK_TOKENS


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

    @staticmethod
    def block_values(layers: int, kv_heads: int, head_dim: int) -> int:
        return layers * kv_heads * 2 * BLOCK_TOKENS * padded_dim(head_dim)

    def cross_pages(self, layer: int) -> Tensor:
        """Returns the pages of one cross-attention layer.

        A block that holds media has its layers' pages dealt out to the cross-attention layers. So
        a table counts pages, not blocks: those of the first such layer.
        """
        return self.pages.flatten(0, 1)[layer:]
