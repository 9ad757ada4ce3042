"""Samples on the device, with the same random numbers and tokens as execution/sampling.py."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from triptych.runners.backends.cuda.kernels import GpuKernels
from triptych.runners.execution import sampling
from triptych.runners.interface.errors import GrammarError
from triptych.runners.interface.request import SampledToken, SamplingParams, ScheduledSequence

Outcome = SampledToken | Exception
Outcomes = dict[int, Outcome]  # The keys are sequence ids.


class AsyncModelOutput(Mapping[int, Outcome]):
    """A step's results by sequence id. The first look at them waits for the device."""

    def __init__(
        self,
        kernels: GpuKernels,
        seqs: Sequence[ScheduledSequence],
        tensors: list[Tensor],
        failed: Outcomes,
    ) -> None:
        self.tokens, self.rows = tensors[0], {seq.sequence_id: i for i, seq in enumerate(seqs)}
        self._seqs, self._failed = seqs, failed
        self._copies, self._done = list(map(kernels.download, tensors)), kernels.gpu.event()

    @cached_property
    def _results(self) -> Outcomes:
        self._done.synchronize()
        results: Outcomes = {}
        rows = zip(self._seqs, *(copy.tolist() for copy in self._copies), strict=True)
        for seq, token, finite, *logprobs in rows:
            outcome: Outcome = SampledToken(token)
            if not finite:
                outcome = sampling.BadLogitsError()
            elif seq.sampling_params and (count := seq.sampling_params.top_logprobs) is not None:
                outcome = SampledToken(token, logprobs[0], logprobs[1][:count], logprobs[2][:count])
            results[seq.sequence_id] = outcome
        return results | self._failed

    def __getitem__(self, sequence_id: int) -> Outcome:
        return self._results[sequence_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)


class TokenCounts:
    """A table on the device, with a row for each sequence that has penalties.

    A cell is twice the token's count in the answer, plus 1 if the prompt has it. The device adds
    each sampled token itself, since the host may not know it yet.
    """

    def __init__(self, kernels: GpuKernels, sequences: int, vocab_size: int) -> None:
        self._kernels, self._free = kernels, list(range(sequences))
        self.table = kernels.buffer(sequences, vocab_size, dtype=torch.int32)
        # Each sequence's row and its number of counted tokens, least recently used first. Every
        # step touches every entry, so jinja2's LRUCache, whose hit is O(n), would be slower.
        self._rows: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def rows_for(self, seqs: Sequence[ScheduledSequence]) -> list[int]:
        """Returns the sequences' rows, to which the caller must add the tokens that it samples."""
        for seq in (seq for seq in seqs if seq.sequence_id in self._rows):
            self._rows.move_to_end(seq.sequence_id)
        return list(map(self._row_for, seqs))

    def _row_for(self, seq: ScheduledSequence) -> int:
        row, counted = self._rows.get(seq.sequence_id, (None, -1))
        if row is None:
            row = self._free.pop() if self._free else self._rows.popitem(last=False)[1][0]
        if counted != seq.end:
            assert seq.sampling_params
            size, history = self.table.shape[1], np.array(seq.history, np.intp)
            prompt, answer = (
                np.bincount(part, minlength=size)[:size]
                for part in np.split(history, [seq.sampling_params.answer_start])
            )
            self.table[row] = self._kernels.upload(torch.from_numpy(2 * answer + (prompt > 0)))
        self._rows[seq.sequence_id] = row, seq.end + 1
        return row


class Sampler:
    """Samples a step's tokens without making the host wait for the device."""

    def __init__(self, kernels: GpuKernels, sequences: int, vocab_size: int) -> None:
        self._kernels, self._counts = kernels, TokenCounts(kernels, sequences, vocab_size)

    def sample(self, seqs: Sequence[ScheduledSequence], logits: Tensor) -> AsyncModelOutput:
        params = [seq.sampling_params for seq in seqs if seq.sampling_params]
        logits = logits.float()
        scores = logits.clone()
        self._add_logit_bias(params, scores)
        if penalized := [i for i, p in enumerate(params) if p.has_penalties]:
            places = self._kernels.integers(penalized)
            rows = self._kernels.integers(self._counts.rows_for([seqs[i] for i in penalized]))
            scores[places] = self._penalize(scores[places], rows, [params[i] for i in penalized])
        self._ban_tokens(seqs, params, scores)
        failed = self._apply_grammars(seqs, scores)
        tokens = scores.argmax(1)
        if random := [i for i, p in enumerate(params) if p.temperature >= sampling.GREEDY_BELOW]:
            own, positions = self._kernels.integers(random), [seqs[i].end for i in random]
            tokens[own] = self._sample_random(scores[own], [params[i] for i in random], positions)
        if penalized:
            self._counts.table[rows, tokens[places]] += 2

        tensors = [tokens, logits.amax(1).isfinite()]
        if counts := [p.top_logprobs for p in params if p.top_logprobs is not None]:
            logprobs = logits.log_softmax(1)
            top = logprobs.topk(min(max(counts), logits.shape[1]))
            tensors += [logprobs.gather(1, tokens[:, None])[:, 0], top.indices, top.values]
        return AsyncModelOutput(self._kernels, seqs, tensors, failed)

    def _columns(
        self, rows: Sequence[Sequence[float]], dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, ...]:
        """Uploads a table in one copy, and returns its columns, each as [rows, 1]."""
        return self._kernels.upload(torch.tensor(rows, dtype=dtype))[:, :, None].unbind(1)

    def _add_logit_bias(self, params: list[SamplingParams], scores: Tensor) -> None:
        if biases := [(i, *pair) for i, p in enumerate(params) for pair in p.logit_bias.items()]:
            rows, ids, amounts = self._columns(biases, torch.float64)
            scores[rows.long(), ids.long()] += amounts.float()

    def _penalize(self, scores: Tensor, rows: Tensor, params: list[SamplingParams]) -> Tensor:
        repetition, presence, frequency = self._columns(
            [(p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for p in params]
        )
        counts = self._counts.table[rows]
        repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(counts > 0, repeated, scores)
        return scores - presence * (counts > 1) - frequency * (counts // 2)

    def _ban_tokens(
        self, seqs: Sequence[ScheduledSequence], params: list[SamplingParams], scores: Tensor
    ) -> None:
        early = [(i, p) for i, p in enumerate(params) if seqs[i].end < p.banned_until]
        if cells := [i * scores.shape[1] + token for i, p in early for token in p.banned_token_ids]:
            scores.view(-1).index_fill_(0, self._kernels.integers(cells), sampling.BANNED_LOGIT)

    def _apply_grammars(self, seqs: Sequence[ScheduledSequence], scores: Tensor) -> Outcomes:
        """Masks the scores, and returns the errors of the grammars that failed.

        The host works out the masks while the device computes the logits.
        """
        masks, failed = {}, Outcomes()
        for place, seq in enumerate(seqs):
            try:
                if matcher := seq.grammar_matcher:
                    masks[place] = np.frombuffer(matcher.token_bitmask(seq.history), np.uint8)
            except GrammarError as error:
                failed[seq.sequence_id] = error
        if masks:
            rows, bits = self._kernels.integers(list(masks)), np.stack(list(masks.values()))
            allowed = np.unpackbits(bits, 1, scores.shape[1], "little")
            banned = self._kernels.upload(torch.from_numpy(allowed == 0))
            scores[rows] = scores[rows].masked_fill(banned, -torch.inf)
        return failed

    def _sample_random(
        self, scores: Tensor, params: list[SamplingParams], positions: list[int]
    ) -> Tensor:
        size = scores.shape[1]
        settings = [
            (p.temperature, p.top_k, p.top_p, p.min_p, sampling.seeded_uniform(p.seed, p.choice, n))
            for p, n in zip(params, positions, strict=True)
        ]
        temperature, top_k, top_p, min_p, uniform = self._columns(settings, torch.float64)
        ids = torch.arange(size, device=scores.device).expand_as(scores)
        weights = ((scores - scores.amax(1, keepdim=True)) / temperature.float()).exp()
        min_weight = min_p.float()
        if any(p.top_k or p.top_p < 1 for p in params):
            order = scores.argsort(dim=1, descending=True, stable=True)
            ranked = weights.gather(1, order).masked_fill((top_k > 0) & (ids >= top_k), 0)
            totals = ranked.cumsum(1, dtype=torch.float64)
            edge = torch.searchsorted(totals, top_p * totals[:, -1:]).clamp(max=size - 1)
            min_weight = torch.maximum(min_weight, ranked.gather(1, edge) * (top_p < 1))
            # With top_k, the random number counts along the ranking, and otherwise along the ids.
            weights = torch.where(top_k > 0, ranked, weights)
            ids = torch.where(top_k > 0, order, ids)
        totals = (weights * (weights >= min_weight)).cumsum(1, dtype=torch.float64)
        found = torch.searchsorted(totals, uniform * totals[:, -1:], right=True)
        return ids.gather(1, found.clamp(max=size - 1))[:, 0]
