"""The tokens that each sequence with penalties has seen, counted on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from triptych.runners.backends.interface import Kernels
from triptych.runners.execution.sequence_slots import SequenceSlots
from triptych.runners.interface.request import ScheduledSequence


class TokenCounts:
    """A table on the device, with a row for each sequence that has penalties.

    A cell is twice the token's count in the answer, plus 1 if the prompt has it. The device adds
    each sampled token itself, since the host may not know it yet.
    """

    def __init__(self, kernels: Kernels, sequences: int, vocab_size: int) -> None:
        self._kernels, self._slots = kernels, SequenceSlots(range(sequences))
        self.table = kernels.buffer(sequences, vocab_size, dtype=torch.int32)
        self._counted = np.full(sequences, -1)  # How many of its sequence's tokens each row has.

    def rows_for(self, seqs: Sequence[ScheduledSequence]) -> NDArray[np.int64]:
        """Returns the sequences' rows, which hold all their tokens so far. The caller adds those
        that it samples, and then calls `advance`."""
        rows, newcomers = self._slots.assign([seq.sequence_id for seq in seqs])
        for seq, row in zip(seqs, rows, strict=True) if newcomers else ():
            if seq.sequence_id in newcomers:
                self._counted[row] = -1
        counted = self._counted.tolist()
        for seq, row in zip(seqs, rows, strict=True):
            if counted[row] != seq.start + len(seq.tokens):
                self._count(seq, row)
        return np.array(rows, np.int64)

    def advance(self, rows: NDArray[np.int64]) -> None:
        self._counted[rows] += 1

    def _count(self, seq: ScheduledSequence, row: int) -> None:
        assert seq.sampling_params
        self._counted[row], cells = -1, self.table[row].zero_()
        parts = np.split(np.array(seq.history, np.int64), [seq.sampling_params.answer_start])
        # A placeholder may lie beyond the logits.
        prompt, answer = (self._kernels.integers(part[part < len(cells)]) for part in parts)
        cells.index_fill_(0, prompt, 1)
        cells.index_add_(0, answer, cells.new_full(answer.shape, 2))
        self._counted[row] = seq.end
