"""The layouts of paged KV."""

import math
from enum import Enum, auto

import torch
from torch import Tensor

from triptych.runners.interface.request import BLOCK_TOKENS


def padded_dim(head_dim: int) -> int:
    """A head's width in a page: a whole number of the widest vectors."""
    return -(-head_dim // 16) * 16


class KvLayout(Enum):
    """How a head's keys and values lie in a block. A tensor of pages shows its own by its shape."""

    TRANSPOSED_KEYS = auto()  # For CPU vectors: values are [tokens, width], keys [width, tokens].
    HND = auto()  # For GPU kernels: both are [tokens, width].

    def page_shape(self, head_dim: int) -> tuple[int, ...]:
        width = padded_dim(head_dim)
        return (2, BLOCK_TOKENS, width) if self is KvLayout.HND else (2, BLOCK_TOKENS * width)


def split_pages(pages: Tensor, head_dim: int | None = None) -> tuple[Tensor, Tensor]:
    """Views pages of either layout as keys and values, each [..., BLOCK_TOKENS, head_dim]."""
    if pages.shape[-2] == BLOCK_TOKENS:
        keys, values = pages.unbind(-3)
    else:
        keys = torch.unflatten(pages[..., 0, :], -1, (-1, BLOCK_TOKENS)).transpose(-1, -2)
        values = torch.unflatten(pages[..., 1, :], -1, (BLOCK_TOKENS, -1))
    return keys[..., :head_dim], values[..., :head_dim]


def block_shapes(shape: tuple[int, ...]) -> set[tuple[int, ...]]:
    """Returns the shapes that a block of [layers, kv_heads, *page_shape] has in all the layouts."""
    width = math.prod(shape[3:]) // BLOCK_TOKENS
    return {(*shape[:2], *layout.page_shape(width)) for layout in KvLayout}


def convert_pages(pages: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Copies pages into the layout that has this shape."""
    converted = pages.new_empty(shape)
    for target, source in zip(split_pages(converted), split_pages(pages), strict=True):
        target.copy_(source)
    return converted


def block_values(layers: int, kv_heads: int, head_dim: int) -> int:
    return layers * kv_heads * 2 * BLOCK_TOKENS * padded_dim(head_dim)
