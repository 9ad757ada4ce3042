"""Lasting places for sequences, in a table that has room for those of one step."""

from collections.abc import Iterable


class SequenceSlots:
    """A sequence keeps its slot until a step without it needs the room, so none has to be freed."""

    def __init__(self, slots: Iterable[int]) -> None:
        self._free = list(slots)[::-1]
        self.held: dict[int, int] = {}  # By sequence id.
        self._last_ids: list[int] = []
        self._last_slots: list[int] = []

    def assign(self, sequence_ids: list[int]) -> tuple[list[int], set[int]]:
        """Returns the sequences' slots, and the ids of those whose slots hold nothing of theirs."""
        if sequence_ids == self._last_ids:
            return self._last_slots, set()
        newcomers = set(sequence_ids).difference(self.held)
        if len(newcomers) > len(self._free):
            self._free += map(self.held.pop, self.held.keys() - sequence_ids)
        self.held |= {sequence_id: self._free.pop() for sequence_id in newcomers}
        self._last_ids = sequence_ids
        self._last_slots = [self.held[sequence_id] for sequence_id in sequence_ids]
        return self._last_slots, newcomers
