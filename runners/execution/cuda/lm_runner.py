"""The LM runner for GPUs. A step only queues work, so the next can be prepared while it runs."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.backends.cuda.kernels import GpuKernels, GpuProgram
from triptych.runners.backends.paged_batch import Segment
from triptych.runners.execution.cuda.sampler import AsyncModelOutput, Sampler
from triptych.runners.execution.cuda.sampler_check import check_sampler
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.execution.lm_runner import LmRunner
from triptych.runners.execution.mtp_drafter import MtpDrafter
from triptych.runners.execution.parallel.group import TensorParallelGroup
from triptych.runners.execution.sampling_row import PlainRow, SamplingRow
from triptych.runners.interface.errors import DeviceLostError
from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.interface.request import ModelOutput, blocks_for
from triptych.runners.interface.request_state import Requests
from triptych.runners.interface.runner import RunnerConfig
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.interface.scheduler_output import SchedulerOutput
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
        count = config.max_sequences
        logit_rows = count + self._max_drafts
        rows = logit_rows + self.prefill_tokens + weights.config.bidirectional_tokens

        def profile() -> None:
            blocks = blocks_for(rows)
            cache = CacheConfig(
                rows, logit_rows, table_entries=blocks, blocks=blocks, slots=1, window_blocks=blocks
            )
            decoder = Decoder(weights, cache)
            decoder.caches.batch.fill([Segment(0, rows, range(blocks))])
            if weights.specs[KvKind.WINDOW]:
                decoder.caches.window_batch.fill([Segment(0, rows, range(blocks))])
            if weights.specs[KvKind.CROSS]:
                decoder.caches.cross_batch.fill([Segment(0, rows, [], range(0))])
            params = SamplingParams(
                temperature=1.0, top_p=0.9, top_logprobs=20, repetition_penalty=1.1
            )
            logits = decoder.forward(rows, range(count))
            if not self._sampler_fault and not weights.config.pooling_head:
                dummies = [PlainRow(-2 - index, params, [0]) for index in range(count)]
                dict(self._sampler.sample(dummies, logits))

        return int(self.kernels.gpu.free_memory_during(profile) * KV_MEMORY_FRACTION)

    def step(self, batch: Requests, scheduled: SchedulerOutput) -> ModelOutput:
        try:
            return super().step(batch, scheduled)
        except torch.AcceleratorError as error:  # Unlike a lack of memory, these do not clear.
            raise DeviceLostError(str(error)) from error

    def compute(self, batch: Requests, scheduled: SchedulerOutput) -> tuple[Requests, Tensor]:
        if not (scheduled.is_ahead and self._only_decoded):
            self._only_decoded = set(map(len, scheduled.positions.values())) == {1}
            return super().compute(batch, scheduled)
        # Most steps are the last one again, a position further on.
        rows = len(batch)
        for tables in self._tables.values():
            tables.paged.advance()
        self._skip_to_windows(rows)
        self.state.fill(batch, self._tokens(batch, scheduled), {}, self.decoder.workspace)
        if self._mtp:
            self._mtp.before_step(batch)
        lora_spans = [(slice(i, i + 1), r.adapter) for i, r in enumerate(batch) if r.adapter]
        return batch, self.decoder.forward(rows, range(rows), lora_spans)

    def sample(self, rows: Sequence[SamplingRow], logits: Tensor) -> ModelOutput:
        if not rows or self._logits_processor or self._sampler_fault:
            return super().sample(rows, logits.float().cpu())
        return self._sampler.sample(rows, logits)

    def is_pending(self, output: ModelOutput) -> bool:
        return output is self._sampler.last_output

    def _run_mtp_head(
        self, mtp: MtpDrafter, scheduled: SchedulerOutput, output: ModelOutput
    ) -> None:
        """If the device samples all of a step's tokens, the head reads them there."""
        if isinstance(output, AsyncModelOutput) and not output.batch.on_host:
            output.add_drafts(*mtp.queue(scheduled, output.batch.ids, output.batch.tokens, {}))
        else:
            mtp.after_step(scheduled, output)

    def _tokens(self, batch: Requests, scheduled: SchedulerOutput) -> Tensor:
        if scheduled.is_ahead:
            return self._sampler.pending_tokens(batch)
        return super()._tokens(batch, scheduled)

    def take_embedding(self, embedding: Tensor) -> Tensor:
        embedding = embedding.to(self.kernels.dtype)
        return self.kernels.upload(embedding) if embedding.is_cpu else embedding
