"""The LM runner for GPUs. A step only queues work, so the next can be prepared while it runs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from triptych.runners.errors import DeviceLostError
from triptych.runners.gpu.kernels import GpuKernels, GpuProgram
from triptych.runners.gpu.sampler import Pending, Sampler
from triptych.runners.kernels.paged import Segment
from triptych.runners.layers.decoder import Decoder, DecoderWeights, Room
from triptych.runners.lm import LmRunner
from triptych.runners.models.family import Generator
from triptych.runners.parallel.group import Group
from triptych.runners.request import UNKNOWN, Chunk, Draw, Holding, blocks_for
from triptych.runners.runner import Results, Wishes

PREFILL_TOKENS = 2048
KV_SHARE = 0.85  # Of what a profiling run leaves. The rest is for graphs, embeddings and adapters.


def graph_sizes(sequences: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, sequences, 32)]
    return [*(size for size in sizes if size < sequences), sequences]


class GpuRunner(LmRunner):
    kernels: GpuKernels

    def __init__(
        self, family: Generator, kernels: GpuKernels, wishes: Wishes, group: Group | None = None
    ) -> None:
        self._sampler = Sampler(kernels, wishes.sequences, family.decoder.vocabulary)
        self._last: Pending | None = None
        super().__init__(family, kernels, wishes, group)
        self.runs_ahead = not family.rules  # Those are applied on the host.
        for program in (self.decoder.body, self.decoder.tail):
            assert isinstance(program, GpuProgram)
            program.capture(graph_sizes(wishes.sequences))

    def _budget(self, wishes: Wishes) -> tuple[int, int]:
        return (wishes.prefill_tokens or PREFILL_TOKENS,) * 2

    def _spare_bytes(self, weights: DecoderWeights, wishes: Wishes) -> int:
        """Runs the largest step on dummy inputs, with the costliest kind of sampling."""
        count, rows = wishes.sequences, wishes.sequences + self.prefill_tokens

        def profile() -> None:
            blocks = blocks_for(rows)
            decoder = Decoder(weights, Room(rows, count, blocks, blocks, len(weights.deltas[:1])))
            decoder.caches.batch.fill([Segment(0, rows, range(blocks))])
            if weights.crosses:
                decoder.caches.cross_batch.fill([Segment(0, rows, [], range(0))])
            draw = Draw(1.0, 0, 0.9, 0, 20, repetition_penalty=1.1)
            chunks = [Chunk(-2 - i, 0, [0], [0], draw, [0]) for i in range(count)]
            dict(self._sampler.sample(chunks, decoder.forward(rows, range(count))))

        return int(self.kernels.gpu.room_beside(profile) * KV_SHARE)

    def step(self, chunks: Sequence[Chunk], media: Mapping[bytes, Tensor]) -> Results:
        try:
            drawing, logits = self.compute(chunks, media)
            if not drawing or self._rules:
                return self.sample_on_host(drawing, logits.float().cpu())
            self._last = self._sampler.sample(drawing, logits)
            return self._last
        except torch.AcceleratorError as error:  # Unlike a lack of memory, these do not clear.
            raise DeviceLostError(str(error)) from error

    def _tokens(self, chunks: Sequence[Chunk]) -> Tensor:
        if chunks[0].tokens[0] != UNKNOWN:
            return super()._tokens(chunks)
        assert self._last is not None
        rows = self.kernels.integers([self._last.rows[chunk.sequence_id] for chunk in chunks])
        return self._last.tokens.index_select(0, rows)

    def take_embedding(self, embedding: Tensor) -> Tensor:
        return self.kernels.upload(embedding.to(self.kernels.dtype))

    def read_frame(self, holding: Holding, start: int) -> Tensor:
        with self.kernels.gpu.beside():  # The step that sampled its token has ended.
            return super().read_frame(holding, start)

    def write_frame(self, holding: Holding, start: int, frame: Tensor) -> None:
        super().write_frame(holding, start, self.kernels.upload(frame))
