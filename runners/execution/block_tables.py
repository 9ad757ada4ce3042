"""Keeps each sequence's block table in a PagedBatch from one step to the next."""

from collections.abc import Sequence
from operator import attrgetter

from triptych.runners.backends.paged_batch import PagedBatch
from triptych.runners.execution.sequence_slots import SequenceSlots
from triptych.runners.interface.request import BLOCK_TOKENS, ScheduledSequence, blocks_for


class BlockTables:
    """Gives a sequence a slot in the batch's tables, and writes only the entries that are new."""

    def __init__(self, batch: PagedBatch, max_sequences: int, windowed: bool = False) -> None:
        self._batch, self._table = batch, attrgetter("window_table" if windowed else "block_table")
        width = len(batch.block_tables) // max_sequences
        self._slots = SequenceSlots([slot * width for slot in range(max_sequences)])

    def fill(self, seqs: Sequence[ScheduledSequence]) -> int:
        """Lays the sequences out as the batch's rows, and returns the number of rows."""
        firsts, newcomers = self._slots.assign([seq.sequence_id for seq in seqs])
        starts, ends = [seq.start for seq in seqs], [seq.start + len(seq.tokens) for seq in seqs]
        for seq, end, first in zip(seqs, ends, firsts, strict=True):
            known = 0 if seq.sequence_id in newcomers else seq.unchanged_blocks
            if known * BLOCK_TOKENS < end:
                self._batch.write_table(first + known, self._table(seq)[known : blocks_for(end)])
        return self._batch.fill_causal(starts, ends, firsts)

    def advance(self, seqs: Sequence[ScheduledSequence]) -> None:
        """A quicker `fill`, if these sequences each had one row last time and now have the next."""
        for row in self._batch.advance():
            entries = self._batch.sequences[row][1]
            last = entries.stop - 1
            self._batch.write_table(last, [self._table(seqs[row])[last - entries.start]])
