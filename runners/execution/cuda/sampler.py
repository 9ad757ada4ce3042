"""Samples on the device, with the same random numbers and tokens as execution/sampling.py."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from triptych.runners.backends.cuda.kernels import GpuKernels
from triptych.runners.execution import sampling
from triptych.runners.execution.cuda import sampling_kernels
from triptych.runners.execution.cuda.token_counts import TokenCounts
from triptych.runners.interface.request import (
    PENDING_TOKEN,
    GrammarCursor,
    SampledToken,
    SamplingParams,
    ScheduledSequence,
)

Outcome = SampledToken | Exception
Outcomes = dict[int, Outcome]  # The keys are sequence ids.

FRACTION_BITS: int = sampling_kernels.FRACTION_BITS.value
MAX_BLOCK = 4096  # The most scores that a kernel's program holds at once.


class BatchSettings:
    """The sampling settings of a batch. They stay on the device while the batch is the same."""

    def __init__(
        self, kernels: GpuKernels, seqs: Sequence[ScheduledSequence], vocab_size: int
    ) -> None:
        self._kernels, self._vocab_size = kernels, vocab_size
        self.ids = [seq.sequence_id for seq in seqs]
        self.params = params = [seq.sampling_params for seq in seqs if seq.sampling_params]
        # The rows that have each thing.
        self.random = [i for i, p in enumerate(params) if p.temperature >= sampling.GREEDY_BELOW]
        self.penalized = [i for i, p in enumerate(params) if p.has_penalties]
        self.constrained = [i for i, seq in enumerate(seqs) if seq.grammar_matcher]
        self.banning = [i for i, p in enumerate(params) if p.banned_token_ids and p.banned_until]
        self.top_logprobs = {
            i: p.top_logprobs for i, p in enumerate(params) if p.top_logprobs is not None
        }
        self.restricts_tokens = any(p.restricts_tokens for p in params)
        self.bias: tuple[Tensor, Tensor] | None = None  # Places in the flat scores, and amounts.
        if cells := [i * vocab_size + id_ for i, p in enumerate(params) for id_ in p.logit_bias]:
            amounts = [amount for p in params for amount in p.logit_bias.values()]
            self.bias = kernels.integers(cells), self._upload_floats(amounts)
        self._tables: tuple[Tensor, Tensor] | None = None

    def describes(self, seqs: Sequence[ScheduledSequence]) -> bool:
        same_ids = self.ids == [seq.sequence_id for seq in seqs]
        return same_ids and self.params == [seq.sampling_params for seq in seqs]

    def tables(self, counts_rows: list[int]) -> tuple[Tensor, Tensor]:
        """The `floats` and `integers` of sampling_kernels.py, given the penalized rows' counts."""
        if self._tables is None:
            floats = [
                (
                    p.temperature * (p.temperature >= sampling.GREEDY_BELOW),
                    p.min_p,
                    p.repetition_penalty,
                    p.presence_penalty,
                    p.frequency_penalty,
                )
                for p in self.params
            ]
            integers = np.full((len(floats), 4), -1)
            integers[:, 0] = [min(p.top_k, self._vocab_size) for p in self.params]
            integers[:, 1] = [int(p.top_p * 2**FRACTION_BITS) for p in self.params]
            integers[self.penalized, 2] = counts_rows
            integers[self.constrained, 3] = range(len(self.constrained))
            self._tables = self._upload_floats(floats), self._kernels.integers(integers)
        return self._tables

    def _upload_floats(self, values: Sequence[object]) -> Tensor:
        return self._kernels.upload(torch.from_numpy(np.array(values, np.float32)))


class AsyncModelOutput(Mapping[int, Outcome]):
    """A step's results by sequence id. The first look at them waits for the device."""

    def __init__(
        self, kernels: GpuKernels, batch: BatchSettings, tensors: list[Tensor], failed: Outcomes
    ) -> None:
        """`tensors` has the tokens, each row's largest logit, and then any logprobs."""
        self.tokens, self.ids = tensors[0], batch.ids
        self._top_logprobs, self._failed = batch.top_logprobs, failed
        self._copies, self._done = list(map(kernels.download, tensors)), kernels.gpu.event()

    @cached_property
    def _results(self) -> Outcomes:
        self._done.synchronize()
        tokens, peaks, *logprobs = (copy.tolist() for copy in self._copies)
        results: Outcomes = dict(zip(self.ids, map(SampledToken, tokens), strict=True))
        for (row, count), own, ids, top in zip(self._top_logprobs.items(), *logprobs, strict=True):
            results[self.ids[row]] = SampledToken(tokens[row], own, ids[:count], top[:count])
        for sequence_id, peak in zip(self.ids, peaks, strict=True):
            if not math.isfinite(peak):
                results[sequence_id] = sampling.BadLogitsError()
        return results | self._failed

    def __getitem__(self, sequence_id: int) -> Outcome:
        return self._results[sequence_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)


class Sampler:
    """Queues a step's sampling behind its forward pass, which the host never waits for."""

    def __init__(self, kernels: GpuKernels, sequences: int, vocab_size: int) -> None:
        self._kernels, self._counts = kernels, TokenCounts(kernels, sequences, vocab_size)
        self._size, self._block = vocab_size, min(MAX_BLOCK, 1 << (vocab_size - 1).bit_length())
        self._blocks = -(-vocab_size // self._block)
        self._batch = BatchSettings(kernels, [], vocab_size)
        self._no_masks = kernels.buffer(1, dtype=torch.int32)
        self.last_output: AsyncModelOutput | None = None

    def settings(self, seqs: Sequence[ScheduledSequence]) -> BatchSettings:
        if not self._batch.describes(seqs):
            self._batch = BatchSettings(self._kernels, seqs, self._size)
        return self._batch

    def pending_tokens(self, seqs: Sequence[ScheduledSequence]) -> Tensor:
        """The tokens that the last step is sampling for these sequences. Do not change them."""
        last, ids = self.last_output, [seq.sequence_id for seq in seqs]
        assert last is not None
        if ids == last.ids:
            return last.tokens
        return last.tokens.index_select(0, self._kernels.integers(list(map(last.ids.index, ids))))

    def sample(self, seqs: Sequence[ScheduledSequence], logits: Tensor) -> AsyncModelOutput:
        batch, failed = self.settings(seqs), Outcomes()
        peaks, tokens = logits.max(1)
        if batch.random or batch.penalized or batch.constrained or batch.banning or batch.bias:
            device = self._kernels.device  # Triton launches on the calling thread's device.
            with torch.cuda.device(device if device.type == "cuda" else -1):
                tokens = self._draw(seqs, logits, peaks, tokens, failed)
        tensors = [tokens, peaks]
        if batch.top_logprobs:
            rows = self._kernels.integers(list(batch.top_logprobs))
            logprobs = logits.index_select(0, rows).log_softmax(1, dtype=torch.float32)
            top = logprobs.topk(min(max(batch.top_logprobs.values()), self._size))
            own = logprobs.gather(1, tokens.index_select(0, rows)[:, None])[:, 0]
            tensors += [own, top.indices, top.values]
        self.last_output = AsyncModelOutput(self._kernels, batch, tensors, failed)
        return self.last_output

    def _draw(
        self,
        seqs: Sequence[ScheduledSequence],
        logits: Tensor,
        peaks: Tensor,
        tokens: Tensor,
        failed: Outcomes,
    ) -> Tensor:
        """Returns the batch's tokens, given the largest logits and their ids."""
        batch, counts, block, blocks = self._batch, self._counts, self._block, self._blocks
        counts_rows = counts.rows_for([seqs[i] for i in batch.penalized])
        settings = batch.tables(counts_rows)
        scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if batch.bias:
            scores.view(-1).index_add_(0, *batch.bias)
        if batch.penalized or batch.constrained:
            masks = self._grammar_masks(seqs, failed) if batch.constrained else self._no_masks
            sampling_kernels.penalize_and_mask[len(seqs), blocks](
                scores, *settings, counts.table, masks, self._size, block, num_warps=8
            )
        if batch.banning:
            self._ban_tokens(seqs, scores)
        if batch.bias or batch.penalized or batch.constrained or batch.banning:
            peaks, tokens = scores.max(1)
        if batch.random or batch.penalized:
            uniforms = np.zeros(len(seqs), np.uint64)
            uniforms[batch.random] = sampling.seeded_bits([seqs[i] for i in batch.random])
            keys = scores.new_empty(len(seqs), blocks * block, dtype=torch.int32)
            sampling_kernels.draw[(len(seqs),)](
                scores, peaks.float(), tokens, self._kernels.integers(uniforms >> 64 - FRACTION_BITS),
                *settings, counts.table, keys, self._size, blocks * block, block, num_warps=16,
            )  # fmt: skip
            counts.advance(counts_rows)
        return tokens

    def _ban_tokens(self, seqs: Sequence[ScheduledSequence], scores: Tensor) -> None:
        params = self._batch.params
        early = [i for i in self._batch.banning if seqs[i].end < params[i].banned_until]
        if cells := [i * self._size + token for i in early for token in params[i].banned_token_ids]:
            flat, places = scores.view(-1), self._kernels.integers(cells)
            # What a grammar has ruled out stays below what is merely banned.
            flat[places] = flat[places].clamp(max=sampling.BANNED_LOGIT)

    def _grammar_masks(self, seqs: Sequence[ScheduledSequence], failed: Outcomes) -> Tensor:
        """Uploads a bit for each token of each constrained row, and adds any errors to `failed`.

        The device is computing this step's logits meanwhile. In a step that runs ahead, the host
        first waits for the tokens of the step before.
        """
        cursors, own = [], [seqs[i] for i in self._batch.constrained]
        for seq in own:
            following = []
            if seq.tokens[0] == PENDING_TOKEN and self.last_output is not None:
                last = self.last_output[seq.sequence_id]
                following = [last.id] if isinstance(last, SampledToken) else []
            assert seq.grammar_matcher
            cursors.append(GrammarCursor(seq.grammar_matcher, seq.history, following))
        words, errors = cursors[0].matcher.token_bitmasks(cursors)
        failed |= {own[place].sequence_id: error for place, error in errors.items()}
        return self._kernels.upload(torch.from_numpy(words[:, : -(-self._size // 32)]))


def check_sampler(kernels: GpuKernels, vocab_size: int) -> str | None:
    """Samples a few rows on the device and on the host, and returns what went wrong, if anything.
    It also compiles the kernels for this size of vocabulary."""
    history = list(range(0, vocab_size, 3))
    all_params = [
        SamplingParams(1.5, top_p=0.9, seed=1),
        SamplingParams(2.0, top_k=20, min_p=0.01, seed=2),
        SamplingParams(1.0, repetition_penalty=3, frequency_penalty=1, seed=3),
    ]
    seqs = [
        ScheduledSequence(n, len(history) - 1, [0], [], params, history)
        for n, params in enumerate(all_params)
    ]
    # Few tokens are likely, so that no draw is close enough to an edge for rounding to matter.
    numbers, logits = np.random.default_rng(0), np.full((len(seqs), vocab_size), -99, np.float32)
    logits[:, numbers.integers(vocab_size, size=40)] = numbers.normal(0, 2, (len(seqs), 40))
    try:
        sampler = Sampler(kernels, len(seqs), vocab_size)
        ours = list(sampler.sample(seqs, kernels.upload(torch.from_numpy(logits))).values())
    except torch.AcceleratorError:
        raise
    except Exception as error:  # Triton's compiler raises many kinds.
        return f"{type(error).__name__}: {error}"
    expected = list(map(sampling.sample_next, seqs, logits))
    return None if ours == expected else "its tokens differ from the host's"
