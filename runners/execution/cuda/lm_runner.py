"""The LM runner for GPUs. A step only queues work, so the next can be prepared while it runs."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from triptych.runners.backends.cuda.kernels import GpuKernels, GpuProgram
from triptych.runners.backends.paged_batch import Segment
from triptych.runners.execution.cuda.sampler import Sampler
from triptych.runners.execution.cuda.sampler_check import check_sampler
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.execution.lm_runner import LmRunner
from triptych.runners.execution.parallel.group import TensorParallelGroup
from triptych.runners.interface.errors import DeviceLostError
from triptych.runners.interface.request import ModelOutput, ScheduledSequence, blocks_for
from triptych.runners.interface.runner import RunnerConfig
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.layers.decoder import CacheConfig, Decoder, DecoderLayers

log = logging.getLogger(__name__)

PREFILL_TOKENS = 2048
# KV takes this much of what a profiling run leaves. Graphs, embeddings and adapters get the rest.
KV_MEMORY_FRACTION = 0.85


def cuda_graph_sizes(sequences: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, sequences, 32)]
    return [*(size for size in sizes if size < sequences), sequences]


class GpuRunner(LmRunner):
    """Adds CUDA graphs for decoding, and sampling on the device, to LmRunner."""

    kernels: GpuKernels

    def __init__(
        self,
        family: DecoderFamily,
        kernels: GpuKernels,
        config: RunnerConfig,
        group: TensorParallelGroup | None = None,
    ) -> None:
        self._sampler = Sampler(kernels, config.max_sequences, family.decoder.vocab_size)
        self._only_decoded = False  # Whether the last step had one row for each sequence.
        self._sampler_fault = check_sampler(kernels, family.decoder.vocab_size)
        if self._sampler_fault:
            message = (
                "Sampling on the host, which is slow: the GPU's sampler failed its check (%s)."
            )
            log.warning(message, self._sampler_fault)
        super().__init__(family, kernels, config, group)
        for program in (self.decoder.body, self.decoder.tail):
            assert isinstance(program, GpuProgram)
            program.capture(cuda_graph_sizes(config.max_sequences))

    def _prefill_budgets(self, config: RunnerConfig) -> tuple[int, int]:
        return (config.prefill_tokens or PREFILL_TOKENS,) * 2

    def _available_kv_bytes(self, weights: DecoderLayers, config: RunnerConfig) -> int:
        """Profiles the largest step on dummy inputs, with the costliest kind of sampling."""
        count, logit_rows = config.max_sequences, config.max_sequences + self._max_drafts
        rows = logit_rows + self.prefill_tokens + weights.config.bidirectional_tokens

        def profile() -> None:
            blocks, slots = blocks_for(rows), 1 if weights.delta_layers else 0
            decoder = Decoder(weights, CacheConfig(rows, logit_rows, blocks, blocks, slots, blocks))
            decoder.caches.batch.fill([Segment(0, rows, range(blocks))])
            if weights.window_attentions:
                decoder.caches.window_batch.fill([Segment(0, rows, range(blocks))])
            if weights.cross_attentions:
                decoder.caches.cross_batch.fill([Segment(0, rows, [], range(0))])
            params = SamplingParams(1.0, 0, 0.9, 0, 20, repetition_penalty=1.1)
            seqs = [ScheduledSequence(-2 - i, 0, [0], [0], params, [0]) for i in range(count)]
            logits = decoder.forward(rows, range(count))
            if not self._sampler_fault:
                dict(self._sampler.sample(seqs, logits) or {})

        return int(self.kernels.gpu.free_memory_during(profile) * KV_MEMORY_FRACTION)

    def step(self, seqs: Sequence[ScheduledSequence], media: Mapping[bytes, Tensor]) -> ModelOutput:
        try:
            return super().step(seqs, media)
        except torch.AcceleratorError as error:  # Unlike a lack of memory, these do not clear.
            raise DeviceLostError(str(error)) from error

    def compute(
        self, seqs: Sequence[ScheduledSequence], media: Mapping[bytes, Tensor]
    ) -> tuple[list[ScheduledSequence], Tensor]:
        only_decoded, self._only_decoded, rows = self._only_decoded, False, len(seqs)
        if not only_decoded or not seqs[0].is_ahead:
            result = super().compute(seqs, media)
            self._only_decoded = all(len(seq.tokens) == 1 for seq in seqs)
            return result
        # Most steps are the last one again, a position further on.
        self._tables.advance(seqs)
        if self._config.window:
            self._window_tables.advance(seqs)
            self._skip_to_windows(rows)
        self.state.fill(seqs, self._tokens(seqs), media, self.decoder.workspace)
        lora_spans = [(slice(i, i + 1), seq.adapter) for i, seq in enumerate(seqs) if seq.adapter]
        logits = self.decoder.forward(rows, range(rows), lora_spans)
        self._only_decoded = True
        return list(seqs), logits

    def sample(self, seqs: Sequence[ScheduledSequence], logits: Tensor) -> ModelOutput:
        on_host = not seqs or self._logits_processor or self._sampler_fault
        output = None if on_host else self._sampler.sample(seqs, logits)
        return output or super().sample(seqs, logits.float().cpu())

    def is_pending(self, output: ModelOutput) -> bool:
        return output is self._sampler.last_output and not self._mtp  # An MTP head has waited.

    def _tokens(self, seqs: Sequence[ScheduledSequence]) -> Tensor:
        if not seqs[0].is_ahead:
            return super()._tokens(seqs)
        return self._sampler.pending_tokens(seqs)

    def take_embedding(self, embedding: Tensor) -> Tensor:
        embedding = embedding.to(self.kernels.dtype)
        return self.kernels.upload(embedding) if embedding.is_cpu else embedding
