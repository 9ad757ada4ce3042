"""The tokens that each sequence with penalties has seen, counted on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from triptych.runners.backends.interface import Kernels
from triptych.runners.execution.sampling_row import SamplingRow
from triptych.runners.execution.sequence_slots import SequenceSlots


class TokenCounts:
    """A table on the device, with a slot for each sequence that has penalties.

    A cell is twice the token's count in the answer, plus 1 if the prompt has it. The device adds
    each sampled token itself, since the host may not know it yet.
    """

    def __init__(self, kernels: Kernels, sequences: int, vocab_size: int) -> None:
        self._kernels = kernels
        self._slots = SequenceSlots(range(sequences))
        self.table = kernels.buffer(sequences, vocab_size, dtype=torch.int32)
        self._counted = np.full(sequences, -1)  # How many of its sequence's tokens each slot has.

    def slots_for(self, rows: Sequence[SamplingRow]) -> NDArray[np.int64]:
        """Returns the rows' slots, which hold all their tokens so far. The caller adds those that
        it samples, and then calls `advance`."""
        slots, newcomers = self._slots.assign([row.sequence_id for row in rows])
        pairs = list(zip(rows, slots, strict=True))
        if newcomers:  # All are marked first, since counting one may fail for lack of memory.
            self._counted[[slot for row, slot in pairs if row.sequence_id in newcomers]] = -1
        counted = self._counted.tolist()
        for row, slot in pairs:
            if counted[slot] != row.end:
                self._count(row, slot)
        return np.array(slots, np.int64)

    def advance(self, slots: NDArray[np.int64]) -> None:
        self._counted[slots] += 1

    def _count(self, row: SamplingRow, slot: int) -> None:
        self._counted[slot] = -1
        cells = self.table[slot].zero_()
        parts = np.split(np.array(row.history, np.int64), [row.sampling_params.answer_start])
        # A placeholder may lie beyond the logits.
        prompt, answer = (self._kernels.integers(part[part < len(cells)]) for part in parts)
        cells.index_fill_(0, prompt, 1)
        cells.index_add_(0, answer, cells.new_full(answer.shape, 2))
        self._counted[slot] = row.end
