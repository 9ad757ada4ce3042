"""Samples on the device, with the same random numbers and tokens as execution/sampling.py."""

import itertools
from collections.abc import ItemsView, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor

from triptych.runners.backends.cuda.kernels import GpuKernels
from triptych.runners.execution import sampling
from triptych.runners.execution.cuda import sampling_kernels
from triptych.runners.execution.cuda.sampling_settings import SamplingSettings
from triptych.runners.execution.cuda.token_counts import TokenCounts
from triptych.runners.interface.request import (
    GrammarCursor,
    SampledToken,
    ScheduledSequence,
)

Outcome = SampledToken | Exception
Outcomes = dict[int, Outcome]  # The keys are sequence ids.

MAX_BLOCK = 4096  # The most scores that the kernel holds at once.


class AsyncModelOutput(Mapping[int, Outcome]):
    """A step's results by sequence id. The first look at them waits for the device."""

    def __init__(
        self, kernels: GpuKernels, batch: SamplingSettings, logprobs: list[Tensor], failed: Outcomes
    ) -> None:
        self.tokens, self.ids = batch.tokens, batch.ids
        self._top_logprobs, self._failed = batch.top_logprobs, failed
        self._copies = [kernels.download(tensor) for tensor in (batch.results, *logprobs)]
        self._done = kernels.gpu.event()

    @cached_property
    def _results(self) -> Outcomes:
        self._done.synchronize()
        (tokens, bad), *logprobs = (copy.tolist() for copy in self._copies)
        results: Outcomes = dict(zip(self.ids, map(SampledToken, tokens), strict=True))
        for (row, count), own, ids, top in zip(self._top_logprobs.items(), *logprobs, strict=True):
            results[self.ids[row]] = SampledToken(tokens[row], own, ids[:count], top[:count])
        for sequence_id in itertools.compress(self.ids, bad):
            results[sequence_id] = sampling.BadLogitsError()
        results |= self._failed
        return results

    def __getitem__(self, sequence_id: int) -> Outcome:
        return self._results[sequence_id]

    def items(self) -> ItemsView[int, Outcome]:
        return self._results.items()

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)


class Sampler:
    """Queues a step's sampling behind its forward pass, which the host never waits for."""

    def __init__(self, kernels: GpuKernels, sequences: int, vocab_size: int) -> None:
        self._kernels, self._counts = kernels, TokenCounts(kernels, sequences, vocab_size)
        self._size, self._block = vocab_size, min(MAX_BLOCK, 1 << (vocab_size - 1).bit_length())
        self._padded = -(-vocab_size // self._block) * self._block
        self._scores = kernels.buffer(sequences, self._padded, dtype=torch.float32)
        self._no_masks = kernels.buffer(1, dtype=torch.int32)
        self._no_randoms = kernels.buffer(1, dtype=torch.int64)
        self._batch: SamplingSettings | None = None
        self.last_output: AsyncModelOutput | None = None

    def pending_tokens(self, seqs: Sequence[ScheduledSequence]) -> Tensor:
        """The tokens that the last step is sampling for these sequences. Do not change them."""
        last, ids = self.last_output, [seq.sequence_id for seq in seqs]
        assert last is not None
        if ids == last.ids:
            return last.tokens
        return last.tokens.index_select(0, self._kernels.integers(list(map(last.ids.index, ids))))

    def sample(self, seqs: Sequence[ScheduledSequence], logits: Tensor) -> AsyncModelOutput | None:
        """Returns None, and does nothing, for a batch that only the host can sample."""
        batch, kernels, failed = self._settings(seqs), self._kernels, Outcomes()
        if batch.restricts_tokens:
            return None
        masks, randoms = self._no_masks, self._no_randoms
        if batch.constrained:
            masks = self._grammar_masks([seqs[i] for i in batch.constrained], failed)
        if batch.random:
            randoms = kernels.integers(sampling.seeded_bits([seqs[i] for i in batch.random]))
        biased = float(self._write_biases(seqs, batch))  # Triton would compile anew for an int.
        # Triton launches on the calling thread's device, which is the first unless it is told.
        with torch.cuda.device(kernels.device) if kernels.device.index else nullcontext():
            sampling_kernels.sample[(len(seqs),)](
                logits.contiguous(), self._scores, biased, batch.floats, batch.integers,
                self._counts.table, masks, randoms, batch.results,
                self._size, self._padded, self._block, num_warps=16,
            )  # fmt: skip
        if batch.penalized:
            self._counts.advance(batch.counts_rows)
        logprobs = self._logprobs(batch, logits) if batch.top_logprobs else []
        self.last_output = AsyncModelOutput(kernels, batch, logprobs, failed)
        return self.last_output

    def _settings(self, seqs: Sequence[ScheduledSequence]) -> SamplingSettings:
        """Returns the batch's settings, and sees that its token counts are up to date."""
        batch, self._batch = self._batch, None
        if not batch or not batch.describes(seqs):
            batch = SamplingSettings(self._kernels, seqs, self._counts)
        elif batch.penalized and not seqs[0].is_ahead:
            self._counts.rows_for([seqs[i] for i in batch.penalized])
        self._batch = batch
        return batch

    def _write_biases(self, seqs: Sequence[ScheduledSequence], batch: SamplingSettings) -> bool:
        """Leaves biases and bans in the scores' memory, if there are any, and says whether."""
        early = [i for i in batch.banning if seqs[i].end < batch.params[i].banned_until]
        banned = [i * self._padded + id_ for i in early for id_ in batch.params[i].banned_token_ids]
        if not banned and not batch.bias:
            return False
        biases = self._scores[: len(seqs)].zero_()
        if batch.bias:
            biases.index_put_(*batch.bias)
        if banned:
            biases.view(-1).index_fill_(0, self._kernels.integers(banned), sampling.BANNED_LOGIT)
        return True

    def _logprobs(self, batch: SamplingSettings, logits: Tensor) -> list[Tensor]:
        """For the rows that ask: the token's own logprob, and the top ids and their logprobs."""
        rows = self._kernels.integers(list(batch.top_logprobs))
        logprobs = logits.index_select(0, rows).log_softmax(1, dtype=torch.float32)
        top = logprobs.topk(min(max(batch.top_logprobs.values()), self._size))
        own = logprobs.gather(1, batch.tokens.index_select(0, rows)[:, None])[:, 0]
        return [own, top.indices, top.values]

    def _grammar_masks(self, seqs: Sequence[ScheduledSequence], failed: Outcomes) -> Tensor:
        """Uploads a bit for each token of each sequence, and adds any errors to `failed`.

        The device is computing this step's logits meanwhile. In a step that runs ahead, the host
        first waits for the tokens of the step before.
        """
        cursors = []
        for seq in seqs:
            following = []
            if seq.is_ahead and self.last_output is not None:
                last = self.last_output[seq.sequence_id]
                following = [last.id] if isinstance(last, SampledToken) else []
            assert seq.grammar_matcher
            cursors.append(GrammarCursor(seq.grammar_matcher, seq.history, following))
        words, errors = cursors[0].matcher.token_bitmasks(cursors)
        failed |= {seqs[place].sequence_id: error for place, error in errors.items()}
        return self._kernels.upload(torch.from_numpy(words[:, : -(-self._size // 32)]))
