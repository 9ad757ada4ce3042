"""A request's lasting state on an LM replica, and the events that it reports."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from triptych.runners.request import Chunk, Draw, Guide, Holding, Item, Sampled, Unit, blocks_for
from triptych.services.lm.prefix import PrefixKeys

_ids = itertools.count()


@dataclass(eq=False)
class Sequence:
    """From its submission until it is Held or removed, only the engine's thread touches it."""

    tokens: list[int]
    items: tuple[Item, ...]
    draw: Draw
    max_length: int
    stop_tokens: frozenset[int] = frozenset()
    hands_off: bool = False  # It stops after one token, and keeps its blocks for decode to pull.
    imports: bool = False  # The KV of all its tokens but the last comes from a prefill replica.
    priority: int = 0  # Lower goes first.
    salt: bytes = b""
    guide: Guide | None = None
    adapter: object = None
    cross_blocks: int = 0  # If any, it absorbs all its units into these before it computes.
    id: int = field(default_factory=lambda: next(_ids))  # Lower is older.

    computed: int = 0  # Positions that have KV.
    block_table: list[int] = field(default_factory=list)
    cross_table: list[int] = field(default_factory=list)
    slot: int | None = None
    generated: int = 0
    cached_tokens: int = 0
    preempted: bool = False
    awaits_kv: bool = False
    # The units still to be read: first those pinned in the encoder cache, then the rest.
    pinned: deque[Unit] = field(default_factory=deque)
    unpinned: deque[Unit] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self._prefix = PrefixKeys(self.items, self.salt)
        self.units = [unit for item in self.items for unit in item.units]
        self.prompt_length = len(self.tokens)

    @property
    def keys(self) -> list[bytes]:
        return self._prefix.of(self.tokens)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def missing_blocks(self) -> int:
        held = len(self.block_table) + len(self.cross_table)
        return blocks_for(len(self.tokens)) + self.cross_blocks - held

    @property
    def holding(self) -> Holding:
        """For a hand-off, which is of all tokens but the last."""
        return Holding(len(self.tokens) - 1, self.block_table, self.cross_table, self.slot or 0)

    def next_chunk(self, count: int, absorbs: range = range(0)) -> Chunk:
        return Chunk(
            self.id,
            self.computed,
            self.tokens[self.computed : self.computed + count],
            self.block_table,
            self.draw if count == self.remaining else None,
            self.tokens,
            self.guide,
            self.adapter,
            self.slot or 0,
            self.cross_table,
            absorbs,
        )

    @property
    def finished(self) -> bool:
        """Meaningful once a token has been sampled."""
        return len(self.tokens) >= self.max_length or self.tokens[-1] in self.stop_tokens


@dataclass(frozen=True)
class Needs:
    """Room is reserved for these units' embeddings."""

    units: list[Unit]


@dataclass(frozen=True)
class Reserved:
    """Blocks are reserved for imported KV, which is lacking from this position on."""

    start: int


@dataclass(frozen=True)
class Token:
    sampled: Sampled
    first: bool
    last: bool


class Held:
    """The prompt's blocks stay as they are until the sequence is removed."""


@dataclass(frozen=True)
class Lost:
    """This replica cannot go on with the sequence, but prefill can resume it."""

    cause: str


@dataclass(frozen=True)
class Failed:
    cause: str
    by_grammar: bool = False


Event = Needs | Reserved | Token | Held | Lost | Failed
