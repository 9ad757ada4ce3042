"""Samples on the device. It draws what runners/sampling.py does, from the same random numbers."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from triptych.runners.errors import GrammarError
from triptych.runners.gpu.kernels import GpuKernels
from triptych.runners.request import Chunk, Draw, Sampled
from triptych.runners.sampling import BARRED, GREEDY_BELOW, BadLogitsError, uniform

Outcome = Sampled | Exception


class Pending(Mapping[int, Outcome]):
    """A step's results by sequence id. The first look at them waits for the device."""

    def __init__(
        self,
        kernels: GpuKernels,
        chunks: Sequence[Chunk],
        tensors: list[Tensor],
        failed: dict[int, Outcome],
    ) -> None:
        self.tokens, self.rows = tensors[0], {c.sequence_id: i for i, c in enumerate(chunks)}
        self._chunks, self._failed = chunks, failed
        self._copies, self._done = list(map(kernels.download, tensors)), kernels.gpu.event()

    @cached_property
    def _results(self) -> dict[int, Outcome]:
        self._done.synchronize()
        results: dict[int, Outcome] = {}
        rows = zip(self._chunks, *(copy.tolist() for copy in self._copies), strict=True)
        for chunk, token, finite, *logprobs in rows:
            outcome: Outcome = Sampled(token)
            if not finite:
                outcome = BadLogitsError("the model's logits are not finite")
            elif chunk.draw and (count := chunk.draw.top_logprobs) is not None:
                outcome = Sampled(token, logprobs[0], logprobs[1][:count], logprobs[2][:count])
            results[chunk.sequence_id] = outcome
        return results | self._failed

    def __getitem__(self, sequence_id: int) -> Outcome:
        return self._results[sequence_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)


class Counts:
    """For the penalties: in each row, twice a token's count in the answer, plus 1 if the prompt
    has it. The device adds each token itself, since the host may not know it yet."""

    def __init__(self, kernels: GpuKernels, sequences: int, vocabulary: int) -> None:
        self._kernels, self.table = (
            kernels,
            kernels.buffer(sequences, vocabulary, dtype=torch.int32),
        )
        self._free = list(range(sequences))
        self._rows: OrderedDict[int, tuple[int, int]] = OrderedDict()  # With the tokens counted.

    def rows_for(self, chunks: Sequence[Chunk]) -> list[int]:
        """The caller then adds each one's next token."""
        for chunk in (chunk for chunk in chunks if chunk.sequence_id in self._rows):
            self._rows.move_to_end(chunk.sequence_id)
        return list(map(self._row_for, chunks))

    def _row_for(self, chunk: Chunk) -> int:
        row, counted = self._rows.get(chunk.sequence_id, (None, -1))
        if row is None:
            row = self._free.pop() if self._free else self._rows.popitem(last=False)[1][0]
        if counted != chunk.end:
            assert chunk.draw
            size, history = self.table.shape[1], np.array(chunk.history, np.intp)
            prompt, answer = (
                np.bincount(part, minlength=size)[:size]
                for part in np.split(history, [chunk.draw.answer_start])
            )
            self.table[row] = self._kernels.upload(torch.from_numpy(2 * answer + (prompt > 0)))
        self._rows[chunk.sequence_id] = row, chunk.end + 1
        return row


class Sampler:
    def __init__(self, kernels: GpuKernels, sequences: int, vocabulary: int) -> None:
        self._kernels, self._counts = kernels, Counts(kernels, sequences, vocabulary)

    def sample(self, chunks: Sequence[Chunk], logits: Tensor) -> Pending:
        draws, logits = [chunk.draw for chunk in chunks if chunk.draw], logits.float()
        scores, failed = self._biased(chunks, draws, logits.clone()), dict[int, Outcome]()
        penalised = [i for i, draw in enumerate(draws) if draw.penalises]
        if penalised:
            places = self._kernels.integers(penalised)
            rows = self._kernels.integers(self._counts.rows_for([chunks[i] for i in penalised]))
            scores[places] = self._penalised(scores[places], rows, [draws[i] for i in penalised])
        self._bar(chunks, draws, scores)
        self._guide(chunks, scores, failed)
        tokens = scores.argmax(1)
        if warm := [i for i, draw in enumerate(draws) if draw.temperature >= GREEDY_BELOW]:
            points = [uniform(draws[i].seed, draws[i].choice, chunks[i].end) for i in warm]
            own = self._kernels.integers(warm)
            tokens[own] = self._draw(scores[own], [draws[i] for i in warm], points)
        if penalised:
            self._counts.table[rows, tokens[places]] += 2

        tensors = [tokens, logits.amax(1).isfinite()]
        if counts := [draw.top_logprobs for draw in draws if draw.top_logprobs is not None]:
            logprobs = logits.log_softmax(1)
            top = logprobs.topk(min(max(counts), logits.shape[1]))
            tensors += [logprobs.gather(1, tokens[:, None])[:, 0], top.indices, top.values]
        return Pending(self._kernels, chunks, tensors, failed)

    def _columns(
        self, rows: Sequence[Sequence[float]], dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, ...]:
        """Each as [rows, 1], from one copy."""
        return self._kernels.upload(torch.tensor(rows, dtype=dtype))[:, :, None].unbind(1)

    def _biased(self, chunks: Sequence[Chunk], draws: list[Draw], scores: Tensor) -> Tensor:
        if biases := [
            (i, *pair) for i, draw in enumerate(draws) for pair in draw.logit_bias.items()
        ]:
            rows, ids, amounts = self._columns(biases, torch.float64)
            scores[rows.long(), ids.long()] += amounts.float()
        return scores

    def _penalised(self, scores: Tensor, rows: Tensor, draws: list[Draw]) -> Tensor:
        repetition, presence, frequency = self._columns(
            [(d.repetition_penalty, d.presence_penalty, d.frequency_penalty) for d in draws]
        )
        counts = self._counts.table[rows]
        repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
        return (
            torch.where(counts > 0, repeated, scores)
            - presence * (counts > 1)
            - frequency * (counts // 2)
        )

    def _bar(self, chunks: Sequence[Chunk], draws: list[Draw], scores: Tensor) -> None:
        early = [i for i, draw in enumerate(draws) if chunks[i].end < draw.barred_until]
        if cells := [
            i * scores.shape[1] + token for i in early for token in draws[i].barred_tokens
        ]:
            scores.view(-1).index_fill_(0, self._kernels.integers(cells), BARRED)

    def _guide(self, chunks: Sequence[Chunk], scores: Tensor, failed: dict[int, Outcome]) -> None:
        """The host works out the masks while the device computes the logits."""
        masks = {}
        for place, chunk in enumerate(chunks):
            try:
                if chunk.guide:
                    masks[place] = np.frombuffer(chunk.guide.allowed(chunk.history), np.uint8)
            except GrammarError as error:
                failed[chunk.sequence_id] = error
        if masks:
            rows, bits = self._kernels.integers(list(masks)), np.stack(list(masks.values()))
            allowed = np.unpackbits(bits, 1, scores.shape[1], "little")
            barred = self._kernels.upload(torch.from_numpy(allowed == 0))
            scores[rows] = scores[rows].masked_fill(barred, -torch.inf)

    def _draw(self, scores: Tensor, draws: list[Draw], points: list[float]) -> Tensor:
        size = scores.shape[1]
        temperature, top_k, top_p, min_p, point = self._columns(
            [
                (d.temperature, d.top_k, d.top_p, d.min_p, p)
                for d, p in zip(draws, points, strict=True)
            ],
            torch.float64,
        )
        ids = torch.arange(size, device=scores.device).expand_as(scores)
        weights = ((scores - scores.amax(1, keepdim=True)) / temperature.float()).exp()
        least = min_p.float()
        if any(draw.top_k or draw.top_p < 1 for draw in draws):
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
