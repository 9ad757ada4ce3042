"""Lasting places for sequences, in a table that has room for those of one step."""

from collections.abc import Iterable


class SequenceSlots:
    """A sequence keeps its slot until a step without it needs the room, so none has to be freed."""

    def __init__(self, slots: Iterable[int]) -> None:
        self._free = list(slots)[::-1]
        self._held: dict[int, int] = {}
        self._last: tuple[list[int], list[int]] = [], []

    def assign(self, sequence_ids: list[int]) -> tuple[list[int], set[int]]:
        """Returns the sequences' slots, and the ids of those whose slots hold nothing of theirs."""
        if sequence_ids == self._last[0]:
            return self._last[1], set()
        newcomers = set(sequence_ids).difference(self._held)
        if len(newcomers) > len(self._free):
            self._free += map(self._held.pop, self._held.keys() - sequence_ids)
        self._held |= {sequence_id: self._free.pop() for sequence_id in newcomers}
        self._last = sequence_ids, [self._held[sequence_id] for sequence_id in sequence_ids]
        return self._last[1], newcomers
