"""The LM runner for our own decoder, as it runs on a CPU."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from triptych.runners.backends.cpu.kernels import NativeKernels
from triptych.runners.backends.cpu.library import AMX
from triptych.runners.backends.interface import Kernels, LoraSpans
from triptych.runners.execution import speculation
from triptych.runners.execution.block_tables import BlockTables
from triptych.runners.execution.cache_plan import describe_cache, longest_sequence, plan_cache
from triptych.runners.execution.family import DecoderFamily
from triptych.runners.execution.mtp_drafter import MtpDrafter
from triptych.runners.execution.page_pools import local_page_pools
from triptych.runners.execution.parallel.group import TensorParallelGroup
from triptych.runners.execution.parallel.leader import LeaderDecoder, SharedAdapter
from triptych.runners.execution.pooled_rows import pool_rows, pooled_results
from triptych.runners.execution.prompt_logprobs import score_prompt
from triptych.runners.execution.sampling import sample_batch, sample_next
from triptych.runners.execution.sampling_row import SamplingRow
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.kv_cache import KvKind
from triptych.runners.interface.request import (
    BLOCK_TOKENS,
    MAX_DRAFTS,
    DraftCosts,
    MediaItem,
    ModelOutput,
    SampledToken,
    Unit,
)
from triptych.runners.interface.request_state import Requests, RequestState
from triptych.runners.interface.runner import Runner, RunnerConfig
from triptych.runners.interface.sampling import SamplingParams
from triptych.runners.interface.scheduler_output import NewRequest, SchedulerOutput, TableEdit
from triptych.runners.layers.decoder import Decoder, DecoderLayers
from triptych.runners.layers.model_state import Embeddings, scheduled_units
from triptych.runners.layers.weight_loader import WeightLoader, read_lora_weights
from triptych.runners.loading.lora import lora_ranks
from triptych.runners.loading.shard import UNSHARDED

log = logging.getLogger(__name__)

PREFILL_TOKENS = 256
PREFILL_TOKENS_PER_THREAD = 16  # The limit in a step with decodes, which wait for all of it.
# An encoder on the same cores then gets four fifths of them. With half, streams that never pause
# would double a picture's wait; with all, they would fall silent.
NICENESS_BESIDE_ENCODER = 6
# AMX computes rows in tiles of 16, and the row that opens a tile costs as much as ten others.
AMX_TILE_ROWS = 16
AMX_OPENING_ROWS = 10
DUMMY_ID = -1


class LmRunner(Runner):
    """Runs a family's decoder on any Kernels, and samples on the host."""

    def __init__(
        self,
        family: DecoderFamily,
        kernels: Kernels,
        config: RunnerConfig,
        group: TensorParallelGroup | None = None,
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.threads = kernels.threads
        if family.encoder_spec and kernels.device.type == "cpu":
            self.niceness = NICENESS_BESIDE_ENCODER
        self._logits_processor = family.logits_processor
        self._group = group
        self.prefill_tokens, self.prefill_tokens_beside_decodes = self._prefill_budgets(config)
        self.max_sequences = config.max_sequences
        generates = not family.decoder.pooling_head
        self._max_drafts = MAX_DRAFTS if config.speculate and generates else 0
        loader = WeightLoader(family, kernels, group.shard if group else UNSHARDED)
        weights, self.state = family.load_decoder(loader)
        self.tensor_names = loader.names_read
        self._config = weights.config
        self._allocate(weights, config)
        drafts = config.speculate and weights.mtp_head
        self._mtp = MtpDrafter(self.decoder, self.state) if drafts else None
        # The warm-up pays for first-use costs, and finds faults, before any request does.
        sampling = SamplingParams(temperature=1.0, top_p=0.9, top_logprobs=1)
        self._run_dummy(sampling if generates else SamplingParams(pooling="last"))

    def _allocate(self, weights: DecoderLayers, config: RunnerConfig) -> None:
        """Divides the free memory among the caches, and records the decoder on them."""
        wanted = config.context_length or self._config.max_positions
        free = config.kv_bytes or self._available_kv_bytes(weights, config)
        step_tokens = self.prefill_tokens + self._config.bidirectional_tokens
        logit_rows = config.max_sequences + self._max_drafts
        rows = logit_rows + step_tokens
        cache = plan_cache(weights, free, config.max_sequences, wanted, rows, logit_rows)
        self.kv_cache = describe_cache(weights, cache, step_tokens)
        # Half is left for media, so that a sequence of the full length always fits.
        self._cross_blocks = cache.blocks // 2 if self.kv_cache.cross else 0
        longest = longest_sequence(cache, self._config.window, self._cross_blocks)
        self.context_length = min(wanted, longest)
        if longest < wanted:
            message = "The context length is %d, not %d: KV memory holds no more (--kv-cache-mb)."
            log.warning(message, longest, wanted)
        group = self._group
        self.decoder = LeaderDecoder(weights, cache, group) if group else Decoder(weights, cache)
        paged = {KvKind.FULL: self.decoder.caches.batch}
        if self.kv_cache.window:
            paged[KvKind.WINDOW] = self.decoder.caches.window_batch
        self._tables = {kind: BlockTables(paged[kind], kind, self.max_sequences) for kind in paged}

    def _prefill_budgets(self, config: RunnerConfig) -> tuple[int, int]:
        """Returns the most prompt tokens in any step, and in a step that also decodes."""
        return config.prefill_tokens or PREFILL_TOKENS, PREFILL_TOKENS_PER_THREAD * self.threads

    def _available_kv_bytes(self, weights: DecoderLayers, config: RunnerConfig) -> int:
        return config.host_bytes()

    def _run_dummy(
        self, params: SamplingParams, drafts: int = 0, wants_draft: bool = False
    ) -> None:
        """Computes a step of one made-up request to its end, in the first block of each cache."""
        request = NewRequest((0,), params, wants_prompt_outputs=bool(params.pooling))
        scheduled = SchedulerOutput(
            new_requests={DUMMY_ID: request},
            table_edits=[TableEdit(DUMMY_ID, kind, 0, [0]) for kind in KvKind],
            positions={DUMMY_ID: range(1 + drafts)},
            drafts={DUMMY_ID: [0] * drafts},
            mtp_ids=[DUMMY_ID] if wants_draft else [],
        )
        self.update(scheduled)
        result = self.execute(scheduled)[DUMMY_ID]
        del self.requests[DUMMY_ID]
        if isinstance(result, Exception):
            raise SetupError(str(result))

    def measure_draft_costs(self) -> DraftCosts | None:
        if not self._max_drafts or self.context_length < BLOCK_TOKENS:
            return None
        run = partial(self._run_dummy, SamplingParams())
        costs = speculation.measure_draft_costs(run, bool(self.kv_cache.recurrent), bool(self._mtp))
        if self.kernels.name == AMX:
            return replace(costs, tile_rows=AMX_TILE_ROWS, opening_rows=AMX_OPENING_ROWS)
        return costs

    def edit_table(self, edit: TableEdit) -> None:
        super().edit_table(edit)
        if tables := self._tables.get(edit.kind):
            tables.edit(edit)

    def step(self, batch: Requests, scheduled: SchedulerOutput) -> ModelOutput:
        sampled, logits = self.compute(batch, scheduled)

        def sample_rows(rows: list[SamplingRow], indices: list[int]) -> ModelOutput:
            return self.sample(rows, logits.index_select(0, self.kernels.integers(indices)))

        if len(logits) > len(sampled):
            drafts = [scheduled.drafts.get(request.sequence_id, ()) for request in sampled]
            output = speculation.verify_drafts(sampled, drafts, sample_rows)
        else:
            output = self.sample(sampled, logits)
        if not scheduled.is_ahead and (pooled := pooled_results(batch)):
            output = {**output, **pooled}
        if self._mtp:
            self._run_mtp_head(self._mtp, scheduled, output)
        for request in () if scheduled.is_ahead else sampled:
            if request.prompt_outputs:
                _attach_prompt_outputs(request, output)
        return output

    def _run_mtp_head(
        self, mtp: MtpDrafter, scheduled: SchedulerOutput, output: ModelOutput
    ) -> None:
        mtp.after_step(scheduled, output)

    def sample(self, rows: Sequence[SamplingRow], logits: Tensor) -> ModelOutput:
        """Samples each row's next token from its logits, on the host."""
        if isinstance(self.kernels, NativeKernels):
            return sample_batch(rows, logits.numpy(), self._logits_processor, self.kernels.sample)
        pairs = zip(rows, logits.numpy(), strict=True)
        return {
            row.sequence_id: sample_next(row, own, self._logits_processor) for row, own in pairs
        }

    def compute(self, batch: Requests, scheduled: SchedulerOutput) -> tuple[Requests, Tensor]:
        """Returns the requests to sample, and their logits, valid until the next call. Each has a
        row of those, and one more for each of its drafts."""
        for request in batch if scheduled.cross_inputs else ():
            if request.sequence_id in scheduled.cross_inputs:
                index = scheduled.cross_inputs[request.sequence_id]
                self.state.write_cross_kv(request, index, scheduled.embeddings, self.decoder)
        # Decodes first: attention hands out its last rows first, and short pieces are best last.
        decodes = [request for request in batch if request.end - request.start == 1]
        batch = decodes + [request for request in batch if request.end - request.start > 1]
        if not batch:
            return [], self.decoder.logits[:0]
        rows = self._lay_out(batch, scheduled.embeddings)
        tokens = self._tokens(batch, scheduled)
        self.state.fill(batch, tokens, scheduled.embeddings, self.decoder.workspace)
        places = zip(batch, self.decoder.caches.batch.sequences, strict=True)
        spans = [(request, span) for request, (span, _) in places]
        if self._mtp:
            self._mtp.before_step(batch)
        # A request's logits are those of its last token and of any drafts, which end its rows.
        wanted = [row for row, request in enumerate(decodes) if request.needs_logits]
        sampled = [decodes[row] for row in wanted]
        for request, span in spans[len(decodes) :]:
            if request.needs_logits:
                sampled.append(request)
                wanted += range(span.stop - 1 - (request.end - len(request.history)), span.stop)
        return sampled, self._forward(spans, rows, wanted)

    def _lay_out(self, batch: Requests, media: Embeddings) -> int:
        """Says where each row's KV goes and which keys it sees. Returns the number of rows."""
        caches = self.decoder.caches
        for tables in self._tables.values():
            rows = tables.fill(batch)
        self._skip_to_windows(rows)
        if self.kv_cache.recurrent:
            slots = [request.tables[KvKind.RECURRENT][0] for request in batch]
            lengths = [request.end - request.start for request in batch]
            caches.batch.slots[:rows] = np.repeat(slots, lengths)
        for read in scheduled_units(batch, media) if self._config.bidirectional_tokens else ():
            if read.unit.bidirectional:
                caches.window_batch.visible[read.rows] = read.unit.end
                if self._config.bidirectional_in_full_layers:
                    caches.batch.visible[read.rows] = read.unit.end
        return rows

    def _skip_to_windows(self, rows: int) -> None:
        if window := self._config.window:
            paged = self.decoder.caches.window_batch
            paged.skipped[:rows] = window.first_visible(paged.positions[:rows])

    def _tokens(self, batch: Requests, scheduled: SchedulerOutput) -> Tensor:
        tokens: list[int] = []
        for request in batch:
            tokens += request.history[request.start : request.end]
            tokens += scheduled.drafts.get(request.sequence_id, ())
        return self.kernels.integers(tokens)

    def _forward(
        self, spans: list[tuple[RequestState, slice]], rows: int, wanted: list[int]
    ) -> Tensor:
        lora_spans = [(span, request.adapter) for request, span in spans if request.adapter]
        asking = [(request, span) for request, span in spans if request.prompt_outputs]
        if not asking:
            return self.decoder.forward(rows, wanted, lora_spans)
        self.decoder.forward(rows, [], lora_spans)
        for request, span in asking:
            self._write_prompt_outputs(request, span, lora_spans)
        logits_of = partial(self.decoder.logits_of, lora_spans=lora_spans)
        pool_rows(asking, logits_of, self.max_sequences)
        return logits_of(wanted)

    def _write_prompt_outputs(
        self, request: RequestState, span: slice, lora_spans: LoraSpans
    ) -> None:
        assert request.prompt_outputs
        if request.sampling_params.aligned_rows:
            self.state.align(request, span, self.decoder.workspace)
        if request.sampling_params.prompt_logprobs is not None:
            score_prompt(
                request.prompt_outputs,
                request.history,
                positions=range(request.start, request.end),
                first_row=span.start,
                logits_of=partial(self.decoder.logits_of, lora_spans=lora_spans),
                max_rows=self.max_sequences,
            )

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]:
        return self.state.embedding_shape(unit)

    def unsupported_output(self, params: SamplingParams) -> str | None:
        if params.aligned_rows and self._group:
            return "word timestamps need a tensor_parallel of 1"
        return None

    def lora_bytes(self, part: bytes) -> int:
        return self.kernels.lora_bytes(lora_ranks(part))

    def load_lora(self, part: bytes) -> object:
        local = self.kernels.load_lora(read_lora_weights(part))
        return SharedAdapter(local, part) if self._group else local

    def progress(self) -> int:
        return self.kernels.progress()

    def unsupported_reason(self, tokens: int, items: Sequence[MediaItem], lora: bool) -> str | None:
        blocks = self.kv_cache.cross.blocks_for(items) if self.kv_cache.cross else 0
        if blocks > self._cross_blocks:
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


def _attach_prompt_outputs(request: RequestState, output: ModelOutput) -> None:
    token = output[request.sequence_id]
    if isinstance(token, SampledToken):
        token.prompt_outputs = request.prompt_outputs
        request.prompt_outputs = None
