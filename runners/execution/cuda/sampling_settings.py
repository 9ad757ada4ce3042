"""A batch's sampling settings, which stay on the device for as long as the batch is the same."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triptych.runners.backends.interface import Kernels
from triptych.runners.execution.cuda import sampling_kernels as columns
from triptych.runners.execution.cuda.token_counts import TokenCounts
from triptych.runners.execution.sampling import GREEDY_BELOW
from triptych.runners.interface.request import ScheduledSequence


class SamplingSettings:
    """`floats` and `integers` are the tables that sampling_kernels.py reads."""

    def __init__(
        self, kernels: Kernels, seqs: Sequence[ScheduledSequence], counts: TokenCounts
    ) -> None:
        def upload_floats(values: Sequence[object]) -> Tensor:
            return kernels.upload(torch.from_numpy(np.array(values, np.float32)))

        self.ids = [seq.sequence_id for seq in seqs]
        self.params = params = [seq.sampling_params for seq in seqs if seq.sampling_params]
        self.restricts_tokens = any(p.restricts_tokens for p in params)
        # The rows that have each thing.
        self.random = [i for i, p in enumerate(params) if p.temperature >= GREEDY_BELOW]
        self.penalized = [i for i, p in enumerate(params) if p.has_penalties]
        self.constrained = [i for i, seq in enumerate(seqs) if seq.grammar_matcher]
        self.banning = [i for i, p in enumerate(params) if p.banned_token_ids and p.banned_until]
        self.top_logprobs = {
            i: p.top_logprobs for i, p in enumerate(params) if p.top_logprobs is not None
        }
        if self.restricts_tokens:  # The host samples such a batch, and counts for itself.
            self.penalized = []
        self.counts_rows = counts.rows_for([seqs[i] for i in self.penalized])

        self.bias: tuple[tuple[Tensor, ...], Tensor] | None = None  # Rows and ids, and amounts.
        if cells := [(i, token) for i, p in enumerate(params) for token in p.logit_bias]:
            amounts = [amount for p in params for amount in p.logit_bias.values()]
            self.bias = kernels.integers(cells).unbind(1), upload_floats(amounts)
        self.floats = upload_floats(
            [
                (
                    p.temperature,
                    p.min_p,
                    p.repetition_penalty,
                    p.presence_penalty,
                    p.frequency_penalty,
                )
                for p in params
            ]
        )
        integers, size = np.full((len(seqs), columns.INTEGERS.value), -1), counts.table.shape[1]
        whole = 2**columns.FRACTION_BITS.value
        integers[:, columns.TOP_K.value] = [min(p.top_k, size) for p in params]
        integers[:, columns.TOP_P.value] = [int(p.top_p * whole) for p in params]
        integers[self.penalized, columns.COUNTS_ROW.value] = self.counts_rows
        integers[self.constrained, columns.MASK_ROW.value] = range(len(self.constrained))
        integers[self.random, columns.RANDOM_ROW.value] = range(len(self.random))
        self.integers = kernels.integers(integers)
        # Each step overwrites these, but only after the work that reads the last step's.
        self.results = kernels.buffer(2, len(seqs), dtype=torch.int64)
        self.tokens = self.results[0]

    def describes(self, seqs: Sequence[ScheduledSequence]) -> bool:
        if self.ids != [seq.sequence_id for seq in seqs]:
            return False
        return seqs[0].is_ahead or self.params == [seq.sampling_params for seq in seqs]
