"""Keeps each request's block table in a PagedBatch from one step to the next."""

from triptych.runners.backends.paged_batch import PagedBatch
from triptych.runners.execution.sequence_slots import SequenceSlots
from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.interface.request_state import Requests
from triptych.runners.interface.scheduler_output import TableEdit


class BlockTables:
    """Gives a request a slot in the batch's tables of one kind. Its table is written whole when it
    gets the slot, and after that only where the scheduler edits it."""

    def __init__(self, paged: PagedBatch, kind: KvKind, max_sequences: int) -> None:
        self.paged = paged
        self._kind = kind
        width = len(paged.block_tables) // max_sequences
        self._slots = SequenceSlots([slot * width for slot in range(max_sequences)])

    def edit(self, edit: TableEdit) -> None:
        first = self._slots.held.get(edit.sequence_id)
        if first is not None and edit.blocks:
            self.paged.write_table(first + edit.first, edit.blocks)

    def fill(self, batch: Requests) -> int:
        """Lays the requests out as the step's rows, and returns the number of rows."""
        firsts, newcomers = self._slots.assign([request.sequence_id for request in batch])
        for request, first in zip(batch, firsts, strict=True) if newcomers else ():
            if request.sequence_id in newcomers:
                self.paged.write_table(first, request.tables[self._kind])
        starts = [request.start for request in batch]
        return self.paged.fill_causal(starts, [request.end for request in batch], firsts)
