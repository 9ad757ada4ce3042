"""Consecutive steps that decode the same sequences, each scheduled before the last has ended."""

from collections import defaultdict

from triptych.runners.interface.request import BLOCK_TOKENS, ScheduledSequence
from triptych.services.lm.sequence import Sequence


class DecodeRun:
    """Works out once what all such steps have in common, so that each costs the host little."""

    def __init__(self, sequences: list[Sequence], first: list[ScheduledSequence]) -> None:
        self.sequences, self.latest = sequences, first
        self._ends = ends = [scheduled.end for scheduled in first]
        self._steps = 0  # Those that have followed the first.
        self._most_steps = (
            min(s.max_length - end for s, end in zip(sequences, ends, strict=True)) - 1
        )
        # The sequences, each with its first end, by the number of steps until it fills a block.
        self._by_phase: dict[int, list[tuple[Sequence, int]]] = defaultdict(list)
        for sequence, end in zip(sequences, ends, strict=True):
            self._by_phase[-end % BLOCK_TOKENS].append((sequence, end))
        self._committed: list[ScheduledSequence] = []  # The step before the latest, to reuse.

    @property
    def steps_left(self) -> int:
        """How many more steps there can be before a sequence reaches its length."""
        return self._most_steps - self._steps

    def at_block_ends(self) -> list[tuple[Sequence, int]]:
        """The sequences for which the latest step fills a block, each with that step's end."""
        return [(s, end + self._steps) for s, end in self._by_phase[self._steps % BLOCK_TOKENS]]

    def next_step(self) -> list[ScheduledSequence]:
        step, steps = self._committed, self._steps
        if steps < 2:  # The first step is of another kind, so there is nothing to reuse yet.
            step = [scheduled.next_decode() for scheduled in self.latest]
        else:
            for scheduled, end in zip(step, self._ends, strict=True):
                scheduled.start = end + steps
                scheduled.unchanged_blocks = -(-scheduled.start // BLOCK_TOKENS)
        self._committed, self.latest, self._steps = self.latest, step, steps + 1
        return step
