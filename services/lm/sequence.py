"""A request's lasting state on an LM replica, and the events that it reports."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from triptych.runners.request import Draw, Item, Sampled, Unit, blocks_for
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
    id: int = field(default_factory=lambda: next(_ids))  # Lower is older.

    computed: int = 0  # Positions that have KV.
    block_table: list[int] = field(default_factory=list)
    generated: int = 0
    cached_tokens: int = 0
    preempted: bool = False
    awaits_kv: bool = False
    # The units still to be read: first those pinned in the encoder cache, then the rest.
    pinned: deque[Unit] = field(default_factory=deque)
    unpinned: deque[Unit] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self._prefix = PrefixKeys(self.items, self.salt)

    @property
    def keys(self) -> list[bytes]:
        return self._prefix.of(self.tokens)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def missing_blocks(self) -> int:
        return blocks_for(len(self.tokens)) - len(self.block_table)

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


Event = Needs | Reserved | Token | Held | Lost | Failed
