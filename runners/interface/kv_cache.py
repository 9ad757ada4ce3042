"""The kinds of cache that a model's layers keep, and how much of each a runner has allocated."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from triptych.runners.interface.request import AttentionWindow, MediaItem


class KvKind(IntEnum):
    """What a layer keeps of a sequence between steps. A sequence has a table for each kind."""

    FULL = 0  # KV for every token.
    WINDOW = 1  # KV for the last tokens. Table entries before the window mean nothing.
    CROSS = 2  # KV for the rows of the sequence's media.
    RECURRENT = 3  # State of a fixed size, in the slot that the table's first entry names.


@dataclass(frozen=True)
class WindowPool:
    """The blocks of windowed layers, which are a pool of their own."""

    window: AttentionWindow
    blocks: int
    step_tokens: int  # The most tokens that one step computes of a prompt.


@dataclass(frozen=True)
class CrossBlocks:
    """Cross-attention KV, which takes its blocks from the pool of full attention."""

    block_rows: int  # The rows of media that one block holds.

    def blocks_for(self, items: Sequence[MediaItem]) -> int:
        rows = sum(unit.rows for item in items for unit in item.units)
        return -(-rows // self.block_rows)


@dataclass(frozen=True)
class RecurrentPool:
    """The slots of recurrent state."""

    slots: int
    keeps_snapshots: bool = True  # Whether the runner can copy one slot to another.


@dataclass(frozen=True)
class KvCacheConfig:
    """A runner's caches. A kind is None if no layer has it."""

    blocks: int  # The pool of full attention.
    # Without full layers, that pool's blocks take no memory, and only carry the prefix's hashes.
    has_full_layers: bool = True
    window: WindowPool | None = None
    cross: CrossBlocks | None = None
    recurrent: RecurrentPool | None = None
