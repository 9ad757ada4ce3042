"""Slots of recurrent state: one for each running sequence, and snapshots in the rest.

Such state has no past to return to. So a cached prefix is of use only up to a block boundary at
which a snapshot was kept. Likewise, a rejected draft sends the state back to the start of its step,
and the next step computes the accepted tokens again.
"""

from collections.abc import Iterable

from triptych.runners.interface.request import BLOCK_TOKENS
from triptych.services.lm.cache.block_pool import BlockPool
from triptych.services.lm.sequence import Sequence

SNAPSHOT_TOKENS = 256


class NoRecurrentState:
    """The pool's interface, which does nothing for a model that has no recurrent state."""

    @property
    def full(self) -> bool:
        return False

    def allocate(self, sequence: Sequence) -> None:
        """Gives a sequence a slot, which holds the state after its computed tokens."""

    def free(self, sequence: Sequence) -> None:
        pass

    def resumable(self, sequence: Sequence, hashes: list[bytes]) -> int:
        """How many of these cached blocks a sequence can skip: up to the last snapshot."""
        return len(hashes)

    def restore(self, sequence: Sequence) -> None:
        """Loads the snapshot for a sequence that has just skipped cached blocks."""

    def until_snapshot(self, sequence: Sequence, tokens: int) -> int:
        """Cuts a prefill chunk of this many tokens short, to end where a snapshot is due."""
        return tokens

    def is_snapshot_due(self, sequence: Sequence, at: int) -> bool:
        return False

    def keep_snapshot(self, sequence: Sequence) -> None:
        """Saves a sequence's state after a step, if a snapshot is due and a slot is free."""

    def prepare_drafts(self, sequence: Sequence, count: int) -> int:
        """Saves the state before a step with drafts, and returns how many that step may have."""
        return count

    def settle_drafts(self, sequence: Sequence, rejected: int) -> bool:
        """Returns whether the step's state stands. If not, the saved one is restored."""
        return True

    def take_copies(self) -> list[tuple[int | None, int]]:
        """The pending copies as (source slot, target slot), with None for the empty state.
        The runner must make them in order, before any other write."""
        return []

    def audit(self, sequences: Iterable[Sequence]) -> None:
        pass


class RecurrentStatePool(NoRecurrentState):
    def __init__(self, capacity: int, keeps_snapshots: bool = True) -> None:
        """Without `keeps_snapshots`, no cached prefix is ever of use."""
        self._pool, self._keeps_snapshots = BlockPool(capacity), keeps_snapshots
        self._copies: list[tuple[int | None, int]] = []

    @property
    def full(self) -> bool:
        return not self._pool.available

    def allocate(self, sequence: Sequence) -> None:
        source = self._snapshot_for(sequence)  # First, since its slot may be the one that we get.
        sequence.state_slot = self._pool.allocate()
        self._copies.append((source, sequence.state_slot))

    def free(self, sequence: Sequence) -> None:
        self._pool.free(_slots(sequence))
        sequence.state_slot = sequence.rollback_slot = None

    def resumable(self, sequence: Sequence, hashes: list[bytes]) -> int:
        if sequence.waiting_for_remote_kv:  # Its state comes from the prefill replica.
            return len(hashes)
        counts = reversed(range(1, len(hashes) + 1))
        return next(
            (count for count in counts if self._pool.find(hashes[count - 1]) is not None), 0
        )

    def restore(self, sequence: Sequence) -> None:
        if sequence.state_slot is not None:
            self._copies.append((self._snapshot_for(sequence), sequence.state_slot))

    def _snapshot_for(self, sequence: Sequence) -> int | None:
        blocks = sequence.num_computed_tokens // BLOCK_TOKENS
        slot = self._pool.find(sequence.block_hashes[blocks - 1]) if blocks else None
        if slot is not None:  # This counts as a use.
            self._pool.touch(slot)
            self._pool.free([slot])
        return slot

    def until_snapshot(self, sequence: Sequence, tokens: int) -> int:
        stop = _next_stop(sequence, sequence.num_computed_tokens)
        return min(tokens, stop - sequence.num_computed_tokens) if self._keeps_snapshots else tokens

    def is_snapshot_due(self, sequence: Sequence, at: int) -> bool:
        return (
            self._keeps_snapshots
            and at > 0
            and not at % BLOCK_TOKENS
            and _next_stop(sequence, at - 1) == at
        )

    def keep_snapshot(self, sequence: Sequence) -> None:
        at = sequence.num_computed_tokens
        if self.full or not self.is_snapshot_due(sequence, at):
            return
        if self._pool.find(block_hash := sequence.block_hashes[at // BLOCK_TOKENS - 1]) is None:
            self._copies.append((sequence.state_slot, slot := self._pool.allocate()))
            self._pool.cache(slot, block_hash)
            self._pool.free([slot])

    def prepare_drafts(self, sequence: Sequence, count: int) -> int:
        count = 0 if self.full else self.until_snapshot(sequence, 1 + count) - 1
        if count:
            sequence.rollback_slot = self._pool.allocate()
            self._copies.append((sequence.state_slot, sequence.rollback_slot))
        return count

    def settle_drafts(self, sequence: Sequence, rejected: int) -> bool:
        kept, spare = sequence.state_slot, sequence.rollback_slot
        if rejected:
            kept, spare = spare, kept
        assert spare is not None
        self._pool.free([spare])
        sequence.state_slot, sequence.rollback_slot = kept, None
        return not rejected

    def take_copies(self) -> list[tuple[int | None, int]]:
        copies, self._copies = self._copies, []
        return copies

    def audit(self, sequences: Iterable[Sequence]) -> None:
        self._pool.audit(map(_slots, sequences))


def _slots(sequence: Sequence) -> list[int]:
    return [slot for slot in (sequence.state_slot, sequence.rollback_slot) if slot is not None]


def _next_stop(sequence: Sequence, position: int) -> int:
    """Where another request is likely to branch off: after a file, or at the prompt's end."""
    ends = [sequence.prompt_length - 1, *(item.units[-1].end for item in sequence.items)]
    stops = (end - end % BLOCK_TOKENS for end in ends)
    regular = position - position % SNAPSHOT_TOKENS + SNAPSHOT_TOKENS
    return min([regular, *(stop for stop in stops if stop > position)])
