"""Samples on the device. It draws what runners/sampling.py does, from the same random numbers."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from triptych.runners.backends.cuda.kernels import GpuKernels
from triptych.runners.execution.sampling import (
    BANNED_LOGIT,
    GREEDY_BELOW,
    BadLogitsError,
    seeded_uniform,
)
from triptych.runners.interface.errors import GrammarError
from triptych.runners.interface.request import SampledToken, SamplingParams, ScheduledSequence

Outcome = SampledToken | Exception


class AsyncModelOutput(Mapping[int, Outcome]):
    """A step's results by sequence id. The first look at them waits for the device."""

    def __init__(
        self,
        kernels: GpuKernels,
        seqs: Sequence[ScheduledSequence],
        tensors: list[Tensor],
        failed: dict[int, Outcome],
    ) -> None:
        self.tokens, self.rows = tensors[0], {c.sequence_id: i for i, c in enumerate(seqs)}
        self._chunks, self._failed = seqs, failed
        self._copies, self._done = list(map(kernels.download, tensors)), kernels.gpu.event()

    @cached_property
    def _results(self) -> dict[int, Outcome]:
        self._done.synchronize()
        results: dict[int, Outcome] = {}
        rows = zip(self._chunks, *(copy.tolist() for copy in self._copies), strict=True)
        for seq, token, finite, *logprobs in rows:
            outcome: Outcome = SampledToken(token)
            if not finite:
                outcome = BadLogitsError("the model's logits are not finite")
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
    """For the penalties: in each row, twice a token's count in the answer, plus 1 if the prompt
    has it. The device adds each token itself, since the host may not know it yet."""

    def __init__(self, kernels: GpuKernels, sequences: int, vocab_size: int) -> None:
        self._kernels, self.table = (
            kernels,
            kernels.buffer(sequences, vocab_size, dtype=torch.int32),
        )
        self._free = list(range(sequences))
        self._rows: OrderedDict[int, tuple[int, int]] = OrderedDict()  # With the tokens counted.

    def rows_for(self, seqs: Sequence[ScheduledSequence]) -> list[int]:
        """The caller then adds each one's next token."""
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
    def __init__(self, kernels: GpuKernels, sequences: int, vocab_size: int) -> None:
        self._kernels, self._counts = kernels, TokenCounts(kernels, sequences, vocab_size)

    def sample(self, seqs: Sequence[ScheduledSequence], logits: Tensor) -> AsyncModelOutput:
        all_params, logits = (
            [seq.sampling_params for seq in seqs if seq.sampling_params],
            logits.float(),
        )
        scores, failed = self._biased(seqs, all_params, logits.clone()), dict[int, Outcome]()
        penalised = [i for i, params in enumerate(all_params) if params.has_penalties]
        if penalised:
            places = self._kernels.integers(penalised)
            rows = self._kernels.integers(self._counts.rows_for([seqs[i] for i in penalised]))
            scores[places] = self._penalised(
                scores[places], rows, [all_params[i] for i in penalised]
            )
        self._ban_tokens(seqs, all_params, scores)
        self._apply_grammars(seqs, scores, failed)
        tokens = scores.argmax(1)
        if warm := [i for i, params in enumerate(all_params) if params.temperature >= GREEDY_BELOW]:
            points = [
                seeded_uniform(all_params[i].seed, all_params[i].choice, seqs[i].end) for i in warm
            ]
            own = self._kernels.integers(warm)
            tokens[own] = self._sample_random(scores[own], [all_params[i] for i in warm], points)
        if penalised:
            self._counts.table[rows, tokens[places]] += 2

        tensors = [tokens, logits.amax(1).isfinite()]
        if counts := [
            params.top_logprobs for params in all_params if params.top_logprobs is not None
        ]:
            logprobs = logits.log_softmax(1)
            top = logprobs.topk(min(max(counts), logits.shape[1]))
            tensors += [logprobs.gather(1, tokens[:, None])[:, 0], top.indices, top.values]
        return AsyncModelOutput(self._kernels, seqs, tensors, failed)

    def _columns(
        self, rows: Sequence[Sequence[float]], dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, ...]:
        """Each as [rows, 1], from one copy."""
        return self._kernels.upload(torch.tensor(rows, dtype=dtype))[:, :, None].unbind(1)

    def _biased(
        self, seqs: Sequence[ScheduledSequence], all_params: list[SamplingParams], scores: Tensor
    ) -> Tensor:
        if biases := [
            (i, *pair) for i, params in enumerate(all_params) for pair in params.logit_bias.items()
        ]:
            rows, ids, amounts = self._columns(biases, torch.float64)
            scores[rows.long(), ids.long()] += amounts.float()
        return scores

    def _penalised(self, scores: Tensor, rows: Tensor, all_params: list[SamplingParams]) -> Tensor:
        repetition, presence, frequency = self._columns(
            [(d.repetition_penalty, d.presence_penalty, d.frequency_penalty) for d in all_params]
        )
        counts = self._counts.table[rows]
        repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
        return (
            torch.where(counts > 0, repeated, scores)
            - presence * (counts > 1)
            - frequency * (counts // 2)
        )

    def _ban_tokens(
        self, seqs: Sequence[ScheduledSequence], all_params: list[SamplingParams], scores: Tensor
    ) -> None:
        early = [i for i, params in enumerate(all_params) if seqs[i].end < params.banned_until]
        if cells := [
            i * scores.shape[1] + token for i in early for token in all_params[i].banned_token_ids
        ]:
            scores.view(-1).index_fill_(0, self._kernels.integers(cells), BANNED_LOGIT)

    def _apply_grammars(
        self, seqs: Sequence[ScheduledSequence], scores: Tensor, failed: dict[int, Outcome]
    ) -> None:
        """The host works out the masks while the device computes the logits."""
        masks = {}
        for place, seq in enumerate(seqs):
            try:
                if seq.grammar_matcher:
                    masks[place] = np.frombuffer(
                        seq.grammar_matcher.token_bitmask(seq.history), np.uint8
                    )
            except GrammarError as error:
                failed[seq.sequence_id] = error
        if masks:
            rows, bits = self._kernels.integers(list(masks)), np.stack(list(masks.values()))
            allowed = np.unpackbits(bits, 1, scores.shape[1], "little")
            barred = self._kernels.upload(torch.from_numpy(allowed == 0))
            scores[rows] = scores[rows].masked_fill(barred, -torch.inf)

    def _sample_random(
        self, scores: Tensor, all_params: list[SamplingParams], points: list[float]
    ) -> Tensor:
        size = scores.shape[1]
        temperature, top_k, top_p, min_p, point = self._columns(
            [
                (d.temperature, d.top_k, d.top_p, d.min_p, p)
                for d, p in zip(all_params, points, strict=True)
            ],
            torch.float64,
        )
        ids = torch.arange(size, device=scores.device).expand_as(scores)
        weights = ((scores - scores.amax(1, keepdim=True)) / temperature.float()).exp()
        least = min_p.float()
        if any(params.top_k or params.top_p < 1 for params in all_params):
            order = scores.argsort(dim=1, descending=True, stable=True)
            ranked = weights.gather(1, order).masked_fill((top_k > 0) & (ids >= top_k), 0)
            totals = ranked.cumsum(1, dtype=torch.float64)
            edge = torch.searchsorted(totals, top_p * totals[:, -1:]).clamp(max=size - 1)
            least = torch.maximum(least, ranked.gather(1, edge) * (top_p < 1))
            # With top_k, the point counts along the ranking, and otherwise along the ids.
            weights, ids = (
                torch.where(top_k > 0, ranked, weights),
                torch.where(top_k > 0, order, ids),
            )
        totals = (weights * (weights >= least)).cumsum(1, dtype=torch.float64)
        found = torch.searchsorted(totals, point * totals[:, -1:], right=True).clamp(max=size - 1)
        return ids.gather(1, found)[:, 0]
