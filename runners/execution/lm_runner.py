"""The LM runner for our own decoder, as it runs on a CPU."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from triptych.runners.backends.cpu.kernels import NativeKernels
from triptych.runners.backends.interface import Kernels
from triptych.runners.execution import speculation
from triptych.runners.execution.block_tables import BlockTables
from triptych.runners.execution.cache_plan import longest_sequence, plan_cache
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.execution.mtp_drafter import MtpDrafter
from triptych.runners.execution.page_pools import local_page_pools
from triptych.runners.execution.parallel.group import TensorParallelGroup
from triptych.runners.execution.parallel.leader import LeaderDecoder, SharedAdapter
from triptych.runners.execution.prompt_logprobs import score_prompt
from triptych.runners.execution.sampling import sample_batch, sample_next
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.request import (
    BLOCK_TOKENS,
    MAX_DRAFTS,
    DraftCosts,
    MediaItem,
    ModelOutput,
    ScheduledSequence,
    WindowPool,
)
from triptych.runners.interface.runner import Runner, RunnerConfig
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.layers.decoder import Decoder, DecoderLayers
from triptych.runners.layers.model_state import ModelState
from triptych.runners.layers.weight_loader import WeightLoader, read_lora_weights
from triptych.runners.loading.lora import lora_ranks
from triptych.runners.loading.shard import UNSHARDED

log = logging.getLogger(__name__)

PREFILL_TOKENS = 256
PREFILL_TOKENS_PER_THREAD = 16  # The limit in a step with decodes, which wait for all of it.
# An encoder on the same cores then gets four fifths of them. With half, streams that never pause
# would double a picture's wait; with all, they would fall silent.
NICENESS_BESIDE_ENCODER = 6


class LmRunner(Runner):
    """Runs a family's decoder on any Kernels, and samples on the host."""

    state: ModelState

    def __init__(
        self,
        family: DecoderFamily,
        kernels: Kernels,
        config: RunnerConfig,
        group: TensorParallelGroup | None = None,
    ) -> None:
        self.kernels, self.threads = kernels, kernels.threads
        if family.encoder_spec and kernels.device.type == "cpu":
            self.niceness = NICENESS_BESIDE_ENCODER
        self._logits_processor, self._group = family.logits_processor, group
        self.prefill_tokens, self.prefill_tokens_beside_decodes = self._prefill_budgets(config)
        self.max_sequences, self._max_drafts = config.max_sequences, MAX_DRAFTS * config.speculate
        loader = WeightLoader(family, kernels, group.shard if group else UNSHARDED)
        weights, self.state = family.load_decoder(loader)
        self.tensor_names, self._config = loader.names_read, weights.config

        wanted = config.context_length or family.decoder.max_positions
        free = config.kv_bytes or self._available_kv_bytes(weights, config)
        step_tokens = self.prefill_tokens + family.decoder.bidirectional_tokens
        logit_rows = config.max_sequences + self._max_drafts
        rows = logit_rows + step_tokens
        cache = plan_cache(weights, free, config.max_sequences, wanted, rows, logit_rows)
        self.num_blocks, self.state_slots = cache.blocks, cache.slots
        if window := self._config.window:
            only = not weights.attentions
            self.window_pool = WindowPool(window, cache.window_blocks, step_tokens, only)
        # Half is left for media, so that a sequence of the full length always fits.
        self._cross_blocks = cache.blocks // 2 if weights.cross_attentions else 0
        self.context_length = min(wanted, longest_sequence(cache, window, self._cross_blocks))
        if self.context_length < wanted:
            message = "The context length is %d, not %d: KV memory holds no more (--kv-cache-mb)."
            log.warning(message, self.context_length, wanted)
        self.decoder = LeaderDecoder(weights, cache, group) if group else Decoder(weights, cache)
        caches = self.decoder.caches
        self._tables = BlockTables(caches.batch, config.max_sequences)
        self._window_tables = BlockTables(caches.window_batch, config.max_sequences, windowed=True)
        drafts = config.speculate and weights.mtp_head
        self._mtp = MtpDrafter(self.decoder, self.state) if drafts else None
        self._warm_up()

    def _prefill_budgets(self, config: RunnerConfig) -> tuple[int, int]:
        """Returns the most prompt tokens in any step, and in a step that also decodes."""
        return config.prefill_tokens or PREFILL_TOKENS, PREFILL_TOKENS_PER_THREAD * self.threads

    def _available_kv_bytes(self, weights: DecoderLayers, config: RunnerConfig) -> int:
        return config.host_bytes()

    def _warm_up(self) -> None:
        """Pays for first-use costs, and finds faults, before any request does."""
        self.state.add_request(-1, [])
        seq = ScheduledSequence(
            -1, 0, [0], [0], SamplingParams(1.0, 0, 0.9, 0, 1), [0], window_table=[0]
        )
        [result] = self.step([seq], {}).values()
        self.state.remove_request(-1)
        if isinstance(result, Exception):
            raise SetupError(str(result))

    def measure_draft_costs(self) -> DraftCosts | None:
        if not self._max_drafts or self.context_length < BLOCK_TOKENS:
            return None
        self.state.add_request(-1, [])
        costs = speculation.measure_draft_costs(
            lambda seq: dict(self.step([seq], {})), bool(self.state_slots), bool(self._mtp)
        )
        self.state.remove_request(-1)
        return costs

    def step(self, seqs: Sequence[ScheduledSequence], media: Mapping[bytes, Tensor]) -> ModelOutput:
        sampled, logits = self.compute(seqs, media)

        def sample_rows(some: list[ScheduledSequence], rows: list[int]) -> ModelOutput:
            return self.sample(some, logits.index_select(0, self.kernels.integers(rows)))

        has_drafts = len(logits) > len(sampled)
        output = (
            speculation.verify_drafts(sampled, sample_rows)
            if has_drafts
            else self.sample(sampled, logits)
        )
        if self._mtp:
            self._mtp.after_step(output)
        return output

    def sample(self, seqs: Sequence[ScheduledSequence], logits: Tensor) -> ModelOutput:
        """Samples each sequence's next token from its row of logits, on the host."""
        if isinstance(self.kernels, NativeKernels):
            return sample_batch(seqs, logits.numpy(), self._logits_processor, self.kernels.sample)
        rows = zip(seqs, logits.numpy(), strict=True)
        return {seq.sequence_id: sample_next(seq, row, self._logits_processor) for seq, row in rows}

    def compute(
        self, seqs: Sequence[ScheduledSequence], media: Mapping[bytes, Tensor]
    ) -> tuple[list[ScheduledSequence], Tensor]:
        """Returns the sequences to sample, and their logits, valid until the next call. Each has a
        row of those, and one more for each of its drafts."""
        for seq in seqs:
            if seq.cross_attention_inputs:
                self.state.write_cross_kv(seq, media, self.decoder)
        # Decodes first: attention hands out its last rows first, and short pieces are best last.
        decodes = [seq for seq in seqs if len(seq.tokens) == 1]
        seqs = decodes + [seq for seq in seqs if len(seq.tokens) > 1]
        if not seqs:
            return [], self.decoder.logits[:0]
        batch, rows = self.decoder.caches.batch, self._fill_batches(seqs)
        spans = [(seq, span) for seq, (span, _) in zip(seqs, batch.sequences, strict=True)]
        if self.state_slots:
            lengths = [len(seq.tokens) for seq in seqs]
            batch.slots[:rows] = np.repeat([seq.state_slot for seq in seqs], lengths)
        self.state.fill(seqs, self._tokens(seqs), media, self.decoder.workspace)
        lora_spans = [(span, seq.adapter) for seq, span in spans if seq.adapter]
        wanted = [row for row, seq in enumerate(decodes) if seq.sampling_params]
        for seq, span in spans[len(decodes) :]:
            if seq.sampling_params:
                wanted += range(span.stop - 1 - seq.drafts, span.stop)
        if self._mtp:
            self._mtp.before_step(spans)
        if [seq for seq in seqs if seq.prompt_outputs]:
            self.decoder.forward(rows, [], lora_spans)
            logits_of = partial(self.decoder.logits_of, lora_spans=lora_spans)
            for seq, span in spans:
                self._write_prompt_outputs(seq, span, logits_of)
            logits = logits_of(wanted)
        else:
            logits = self.decoder.forward(rows, wanted, lora_spans)
        return [seq for seq in seqs if seq.sampling_params], logits

    def _fill_batches(self, seqs: Sequence[ScheduledSequence]) -> int:
        """Says where each row's KV goes and which keys it sees. Returns the number of rows."""
        caches, config = self.decoder.caches, self._config
        rows = self._tables.fill(seqs)
        if config.window:
            self._window_tables.fill(seqs)
            self._skip_to_windows(rows)
        for _, unit, _, span in (
            self.state.scheduled_units(seqs) if config.bidirectional_tokens else ()
        ):
            if unit.bidirectional:
                caches.window_batch.visible[span] = unit.end
                if config.bidirectional_in_full_layers:
                    caches.batch.visible[span] = unit.end
        return rows

    def _skip_to_windows(self, rows: int) -> None:
        assert self._config.window
        batch = self.decoder.caches.window_batch
        batch.skipped[:rows] = self._config.window.first_visible(batch.positions[:rows])

    def _write_prompt_outputs(
        self, seq: ScheduledSequence, span: slice, logits_of: Callable[[Sequence[int]], Tensor]
    ) -> None:
        if seq.prompt_outputs and seq.prompt_outputs.params.aligned_rows:
            self.state.align(seq, span, self.decoder.workspace)
        if seq.prompt_outputs and seq.prompt_outputs.params.prompt_logprobs is not None:
            score_prompt(seq, span.start, logits_of, self.max_sequences)

    def unsupported_output(self, params: SamplingParams) -> str | None:
        if params.aligned_rows and self._group:
            return "word timestamps need a tensor_parallel of 1"
        return None

    def _tokens(self, seqs: Sequence[ScheduledSequence]) -> Tensor:
        return self.kernels.integers([token for seq in seqs for token in seq.tokens])

    def lora_bytes(self, part: bytes) -> int:
        return self.kernels.lora_bytes(lora_ranks(part))

    def load_lora(self, part: bytes) -> object:
        local = self.kernels.load_lora(read_lora_weights(part))
        return SharedAdapter(local, part) if self._group else local

    def progress(self) -> int:
        return self.kernels.progress()

    def unsupported_reason(self, tokens: int, items: Sequence[MediaItem], lora: bool) -> str | None:
        if (blocks := self.state.cross_blocks(items)) > self._cross_blocks:
            return f"its media takes {blocks} KV blocks, of {self._cross_blocks} (kv_cache_mb)"
        return None

    def copy_state(self, source: int | None, target: int) -> None:
        self.decoder.copy_state(source, target)

    def page_pools(self) -> list[Any]:
        if isinstance(self.decoder, LeaderDecoder):
            return self.decoder.page_pools()
        return local_page_pools(self.decoder.caches)

    def synchronize(self) -> None:
        self.decoder.synchronize()
