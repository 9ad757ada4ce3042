"""The LM runner for our own decoder, as it runs on a CPU."""

import logging
import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from triptych.runners.errors import SetupError
from triptych.runners.kernels.interface import Kernels
from triptych.runners.kernels.paged import Segment
from triptych.runners.layers.decoder import Decoder, DecoderWeights, Room
from triptych.runners.layers.model_state import ModelState
from triptych.runners.models.family import Generator
from triptych.runners.parallel.group import Group
from triptych.runners.parallel.leader import LeadingDecoder, SharedAdapter
from triptych.runners.request import BLOCK_TOKENS, Chunk, Draw, Holding, Item, blocks_for
from triptych.runners.runner import Results, Runner, Wishes
from triptych.runners.sampling import sample_after
from triptych.runners.shard import WHOLE
from triptych.runners.weights import Weights, read_low_ranks

log = logging.getLogger(__name__)

SNAPSHOTS_PER_SEQUENCE = 2

PREFILL_TOKENS = 256
PREFILL_TOKENS_PER_THREAD = 16  # Beside decodes, which pause for the whole step.


class LmRunner(Runner):
    state: ModelState

    def __init__(
        self, family: Generator, kernels: Kernels, wishes: Wishes, group: Group | None = None
    ) -> None:
        self.kernels, self.threads, self._rules, self._group = (
            kernels,
            kernels.threads,
            family.rules,
            group,
        )
        self.prefill_tokens, self.prefill_tokens_beside_decodes = self._budget(wishes)
        source = Weights(family, kernels, group.shard if group else WHOLE)
        weights = DecoderWeights(family, source)
        self.state, self.tensor_names = family.model_state(source), source.names_read
        self._slot_layers = len(weights.deltas)

        wanted = wishes.context_length or family.decoder.max_positions
        room = self._plan_room(weights, wishes, wanted)
        self.blocks, self.slots = room.blocks, room.slots
        # Half is left for media, so that a sequence of the full length always fits.
        self._cross_blocks = room.blocks // 2 if weights.crosses else 0
        self.context_length = min(wanted, (room.blocks - self._cross_blocks) * BLOCK_TOKENS)
        if self.context_length < wanted:
            message = "The context length is %d, not %d: KV memory holds no more (--kv-cache-mb)."
            log.warning(message, self.context_length, wanted)
        self.decoder = LeadingDecoder(weights, room, group) if group else Decoder(weights, room)
        self._warm_up()

    def _budget(self, wishes: Wishes) -> tuple[int, int]:
        return wishes.prefill_tokens or PREFILL_TOKENS, PREFILL_TOKENS_PER_THREAD * self.threads

    def _spare_bytes(self, weights: DecoderWeights, wishes: Wishes) -> int:
        return wishes.host_bytes()

    def _plan_room(self, weights: DecoderWeights, wishes: Wishes, context: int) -> Room:
        """Recurrent state takes up to half of the memory."""
        free, slots = wishes.kv_bytes or self._spare_bytes(weights, wishes), 0
        if slot_bytes := 4 * math.prod(weights.slot_shape):
            slots = min(free // 2 // slot_bytes, wishes.sequences * (1 + SNAPSHOTS_PER_SEQUENCE))
            free -= slots * slot_bytes
        entries = wishes.sequences * blocks_for(context)
        blocks = free // weights.block_bytes
        if not weights.crosses:
            blocks = min(blocks, entries)
        if blocks < 1 or (slot_bytes and not slots):
            raise SetupError("there is no memory left for KV after loading the weights")
        return Room(
            wishes.sequences + self.prefill_tokens, wishes.sequences, entries, blocks, slots
        )

    def _warm_up(self) -> None:
        """Pays for first-use costs, and finds faults, before any request does."""
        self.state.add_request(-1, [])
        chunk = Chunk(-1, 0, [0], [0], Draw(1.0, 0, 0.9, 0, 1), [0])
        [result] = self.step([chunk], {}).values()
        self.state.remove_request(-1)
        if isinstance(result, Exception):
            raise SetupError(str(result))

    def step(self, chunks: Sequence[Chunk], media: Mapping[bytes, Tensor]) -> Results:
        return self.sample_on_host(*self.compute(chunks, media))

    def sample_on_host(self, drawing: Sequence[Chunk], logits: Tensor) -> Results:
        rows = zip(drawing, logits.numpy(), strict=True)
        return {chunk.sequence_id: sample_after(chunk, row, self._rules) for chunk, row in rows}

    def compute(
        self, chunks: Sequence[Chunk], media: Mapping[bytes, Tensor]
    ) -> tuple[list[Chunk], Tensor]:
        """The chunks that have a draw, and their logits, which are valid until the next call."""
        for chunk in chunks:
            if chunk.absorbs:
                self.state.absorb(chunk, media, self.decoder)
        # Decodes first: attention hands out its last rows first, and short pieces are best last.
        chunks = sorted((c for c in chunks if c.tokens), key=lambda chunk: len(chunk.tokens) > 1)
        if not chunks:
            return [], self.decoder.logits[:0]
        batch = self.decoder.caches.batch
        rows = batch.fill(Segment(chunk.start, chunk.end, chunk.block_table) for chunk in chunks)
        spans = list(zip(chunks, (span for span, _ in batch.sequences), strict=True))
        for chunk, span in spans if self.slots else ():
            batch.slots[span] = chunk.slot
        self.state.fill(chunks, self._tokens(chunks), media, self.decoder.work)
        adapted = [(span, chunk.adapter) for chunk, span in spans if chunk.adapter]
        wanted = [span.stop - 1 for chunk, span in spans if chunk.draw]
        return [chunk for chunk in chunks if chunk.draw], self.decoder.forward(
            rows, wanted, adapted
        )

    def _tokens(self, chunks: Sequence[Chunk]) -> Tensor:
        return self.kernels.integers([token for chunk in chunks for token in chunk.tokens])

    def adapt(self, part: bytes) -> object:
        local = self.kernels.adapt(read_low_ranks(part))
        return SharedAdapter(local, part) if self._group else local

    def progress(self) -> int:
        return self.kernels.progress()

    def objection(self, tokens: int, items: Sequence[Item], adapted: bool) -> str | None:
        if (blocks := self.state.cross_blocks(items)) > self._cross_blocks:
            return f"its media takes {blocks} KV blocks, of {self._cross_blocks} (kv_cache_mb)"
        return None

    def copy_slot(self, source: int | None, target: int) -> None:
        self.decoder.copy_slot(source, target)

    def state_frames(self, holding: Holding) -> int:
        return len(holding.cross_table) + self._slot_layers

    def read_frame(self, holding: Holding, start: int) -> Tensor:
        if start < holding.tokens:
            tokens = min(BLOCK_TOKENS, holding.tokens - start)
            return self.decoder.read_block(holding.block_table[start // BLOCK_TOKENS], tokens)
        if (index := start - holding.tokens) < len(holding.cross_table):
            return self.decoder.read_block(holding.cross_table[index], BLOCK_TOKENS)
        return self.decoder.caches.states[holding.slot, index - len(holding.cross_table)].cpu()

    def write_frame(self, holding: Holding, start: int, frame: Tensor) -> None:
        if start < holding.tokens:
            self.decoder.write_block(holding.block_table[start // BLOCK_TOKENS], frame)
        elif (index := start - holding.tokens) < len(holding.cross_table):
            self.decoder.write_block(holding.cross_table[index], frame)
        else:
            self.decoder.write_slot(holding.slot, index - len(holding.cross_table), frame)
