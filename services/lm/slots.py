"""Slots of recurrent state: one for each running sequence, and snapshots in the rest.

Such state has no past to return to. So a cached prefix is of use only up to a block boundary at
which a snapshot was kept.
"""

from collections.abc import Iterable

from triptych.runners.request import BLOCK_TOKENS
from triptych.services.lm.block_pool import BlockPool
from triptych.services.lm.sequence import Sequence

SNAPSHOT_TOKENS = 256


class Slots:
    """For a model that has no recurrent state."""

    @property
    def full(self) -> bool:
        return False

    def take(self, sequence: Sequence) -> None:
        """Gives it a slot, with the state after the tokens that it has computed."""

    def release(self, sequence: Sequence) -> None:
        pass

    def resumable(self, sequence: Sequence, keys: list[bytes]) -> int:
        """How many of these cached blocks it can skip."""
        return len(keys)

    def restore(self, sequence: Sequence) -> None:
        """It has skipped so many."""

    def until_snapshot(self, sequence: Sequence, tokens: int) -> int:
        """How many of so many tokens its next chunk may have."""
        return tokens

    def is_snapshot_due(self, sequence: Sequence, at: int) -> bool:
        return False

    def keep_snapshot(self, sequence: Sequence) -> None:
        """It has computed a chunk."""

    def take_copies(self) -> list[tuple[int | None, int]]:
        """From slot to slot, or from the empty state. Make them in order, before other writes."""
        return []

    def audit(self, sequences: Iterable[Sequence]) -> None:
        pass


class Snapshots(Slots):
    def __init__(self, capacity: int, keeps: bool = True) -> None:
        """Unless it `keeps` snapshots, no prefix is ever of use."""
        self._pool, self._keeps = BlockPool(capacity), keeps
        self._copies: list[tuple[int | None, int]] = []

    @property
    def full(self) -> bool:
        return not self._pool.available

    def take(self, sequence: Sequence) -> None:
        source = self._snapshot_for(sequence)  # First, since its slot may be the one that we get.
        sequence.slot = self._pool.allocate()
        self._copies.append((source, sequence.slot))

    def release(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self._pool.release([sequence.slot])
            sequence.slot = None

    def resumable(self, sequence: Sequence, keys: list[bytes]) -> int:
        if sequence.imports:  # Its state comes from the prefill replica.
            return len(keys)
        counts = reversed(range(1, len(keys) + 1))
        return next((count for count in counts if self._pool.find(keys[count - 1]) is not None), 0)

    def restore(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self._copies.append((self._snapshot_for(sequence), sequence.slot))

    def _snapshot_for(self, sequence: Sequence) -> int | None:
        blocks = sequence.computed // BLOCK_TOKENS
        slot = self._pool.find(sequence.keys[blocks - 1]) if blocks else None
        if slot is not None:  # This counts as a use.
            self._pool.share(slot)
            self._pool.release([slot])
        return slot

    def until_snapshot(self, sequence: Sequence, tokens: int) -> int:
        stop = _next_stop(sequence, sequence.computed)
        return min(tokens, stop - sequence.computed) if self._keeps else tokens

    def is_snapshot_due(self, sequence: Sequence, at: int) -> bool:
        return (
            self._keeps and at > 0 and not at % BLOCK_TOKENS and _next_stop(sequence, at - 1) == at
        )

    def keep_snapshot(self, sequence: Sequence) -> None:
        at = sequence.computed
        if self.full or not self.is_snapshot_due(sequence, at):
            return
        if self._pool.find(key := sequence.keys[at // BLOCK_TOKENS - 1]) is None:
            self._copies.append((sequence.slot, slot := self._pool.allocate()))
            self._pool.publish(slot, key)
            self._pool.release([slot])

    def take_copies(self) -> list[tuple[int | None, int]]:
        copies, self._copies = self._copies, []
        return copies

    def audit(self, sequences: Iterable[Sequence]) -> None:
        self._pool.audit([s.slot] for s in sequences if s.slot is not None)


def _next_stop(sequence: Sequence, position: int) -> int:
    """Where another request is likely to branch off: after a file, or at the prompt's end."""
    ends = [sequence.prompt_length - 1, *(item.units[-1].end for item in sequence.items)]
    stops = (end - end % BLOCK_TOKENS for end in ends)
    regular = position - position % SNAPSHOT_TOKENS + SNAPSHOT_TOKENS
    return min([regular, *(stop for stop in stops if stop > position)])
