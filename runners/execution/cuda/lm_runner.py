"""The LM runner for GPUs. A step only queues work, so the next can be prepared while it runs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from triptych.runners.backends.cuda.kernels import GpuKernels, GpuProgram
from triptych.runners.backends.paged_kv import Segment
from triptych.runners.execution.cuda.sampler import AsyncModelOutput, Sampler
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.execution.lm_runner import LmRunner
from triptych.runners.execution.parallel.group import TensorParallelGroup
from triptych.runners.interface.errors import DeviceLostError
from triptych.runners.interface.request import (
    PENDING_TOKEN,
    KvBlocks,
    SamplingParams,
    ScheduledSequence,
    blocks_for,
)
from triptych.runners.interface.runner import ModelOutput, RunnerConfig
from triptych.runners.layers.decoder import CacheConfig, Decoder, DecoderWeights

PREFILL_TOKENS = 2048
KV_MEMORY_FRACTION = (
    0.85  # Of what a profiling run leaves. The rest is for graphs, embeddings and adapters.
)


def cuda_graph_sizes(sequences: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, sequences, 32)]
    return [*(size for size in sizes if size < sequences), sequences]


class GpuRunner(LmRunner):
    kernels: GpuKernels

    def __init__(
        self,
        family: DecoderFamily,
        kernels: GpuKernels,
        runner_config: RunnerConfig,
        group: TensorParallelGroup | None = None,
    ) -> None:
        self._sampler = Sampler(kernels, runner_config.max_sequences, family.decoder.vocab_size)
        self._last: AsyncModelOutput | None = None
        super().__init__(family, kernels, runner_config, group)
        for program in (self.decoder.body, self.decoder.tail):
            assert isinstance(program, GpuProgram)
            program.capture(cuda_graph_sizes(runner_config.max_sequences))

    def _budget(self, runner_config: RunnerConfig) -> tuple[int, int]:
        return (runner_config.prefill_tokens or PREFILL_TOKENS,) * 2

    def _spare_bytes(self, weights: DecoderWeights, runner_config: RunnerConfig) -> int:
        """Runs the largest step on dummy inputs, with the costliest kind of sampling."""
        count, rows = runner_config.max_sequences, runner_config.max_sequences + self.prefill_tokens

        def profile() -> None:
            blocks = blocks_for(rows)
            decoder = Decoder(
                weights, CacheConfig(rows, count, blocks, blocks, len(weights.delta_layers[:1]))
            )
            decoder.caches.batch.fill([Segment(0, rows, range(blocks))])
            if weights.cross_attentions:
                decoder.caches.cross_batch.fill([Segment(0, rows, [], range(0))])
            params = SamplingParams(1.0, 0, 0.9, 0, 20, repetition_penalty=1.1)
            seqs = [ScheduledSequence(-2 - i, 0, [0], [0], params, [0]) for i in range(count)]
            dict(self._sampler.sample(seqs, decoder.forward(rows, range(count))))

        return int(self.kernels.gpu.free_memory_during(profile) * KV_MEMORY_FRACTION)

    def step(self, seqs: Sequence[ScheduledSequence], media: Mapping[bytes, Tensor]) -> ModelOutput:
        try:
            sampled_seqs, logits = self.compute(seqs, media)
            if not sampled_seqs or self._logits_processor:
                return self.sample_on_host(sampled_seqs, logits.float().cpu())
            self._last = self._sampler.sample(sampled_seqs, logits)
            return self._last
        except torch.AcceleratorError as error:  # Unlike a lack of memory, these do not clear.
            raise DeviceLostError(str(error)) from error

    def is_pending(self, output: ModelOutput) -> bool:
        return output is self._last

    def _tokens(self, seqs: Sequence[ScheduledSequence]) -> Tensor:
        if seqs[0].tokens[0] != PENDING_TOKEN:
            return super()._tokens(seqs)
        assert self._last is not None
        rows = self.kernels.integers([self._last.rows[seq.sequence_id] for seq in seqs])
        return self._last.tokens.index_select(0, rows)

    def take_embedding(self, embedding: Tensor) -> Tensor:
        return self.kernels.upload(embedding.to(self.kernels.dtype))

    def read_frame(self, blocks: KvBlocks, start: int) -> Tensor:
        with self.kernels.gpu.copy_stream():  # The step that sampled its token has ended.
            return super().read_frame(blocks, start)

    def write_frame(self, blocks: KvBlocks, start: int, frame: Tensor) -> None:
        super().write_frame(blocks, start, self.kernels.upload(frame))
