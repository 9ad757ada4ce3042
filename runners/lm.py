"""The LM runner: chunks in, tokens out."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from triptych.runners.errors import SetupError
from triptych.runners.kernels.interface import Kernels
from triptych.runners.kernels.paged import Segment
from triptych.runners.layers.decoder import Decoder, DecoderWeights, Room
from triptych.runners.models.family import Generator
from triptych.runners.request import BLOCK_TOKENS, Chunk, Draw, Holding, Sampled, blocks_for
from triptych.runners.sampling import sample_after
from triptych.runners.weights import Weights, read_low_ranks

log = logging.getLogger(__name__)

SNAPSHOTS_PER_SEQUENCE = 2

Results = dict[int, Sampled | Exception]  # By sequence id.


@dataclass(frozen=True)
class Wishes:
    kv_bytes: Callable[[], int]  # Called once the weights are in memory.
    rows: int
    sequences: int
    context_length: int | None = None


class LmRunner:
    def __init__(self, family: Generator, kernels: Kernels, wishes: Wishes) -> None:
        self.kernels, self._rules = kernels, family.rules
        source = self._open_weights(family)
        weights = DecoderWeights(family, source)
        self.state, self.tensor_names = family.model_state(source), source.names_read
        self._slot_layers = len(weights.deltas)

        wanted = wishes.context_length or family.decoder.max_positions
        room = self._plan_room(weights, wishes, wanted)
        self.blocks, self.slots = room.blocks, room.slots
        # Half is left for media, so that a sequence of the full length always fits.
        self.cross_blocks = room.blocks // 2 if weights.crosses else 0
        self.context_length = min(wanted, (room.blocks - self.cross_blocks) * BLOCK_TOKENS)
        if self.context_length < wanted:
            message = "The context length is %d, not %d: KV memory holds no more (--kv-cache-mb)."
            log.warning(message, self.context_length, wanted)
        self.decoder = self._make_decoder(weights, room)
        self._warm_up()

    def _open_weights(self, family: Generator) -> Weights:
        return Weights(family, self.kernels)

    def _make_decoder(self, weights: DecoderWeights, room: Room) -> Decoder:
        return Decoder(weights, room)

    def _plan_room(self, weights: DecoderWeights, wishes: Wishes, context: int) -> Room:
        """Recurrent state takes up to half of the memory."""
        free, slots = wishes.kv_bytes(), 0
        if slot_bytes := 4 * math.prod(weights.slot_shape):
            slots = min(free // 2 // slot_bytes, wishes.sequences * (1 + SNAPSHOTS_PER_SEQUENCE))
            free -= slots * slot_bytes
        entries = wishes.sequences * blocks_for(context)
        blocks = free // weights.block_bytes
        if not weights.crosses:
            blocks = min(blocks, entries)
        if blocks < 1 or (slot_bytes and not slots):
            raise SetupError("there is no memory left for KV after loading the weights")
        return Room(wishes.rows, wishes.sequences, entries, blocks, slots)

    def _warm_up(self) -> None:
        """Pays for first-use costs, and finds faults, before any request does."""
        self.state.add_request(-1, [])
        chunk = Chunk(-1, 0, [0], [0], Draw(1.0, 0, 0.9, 0, 1), [0])
        [result] = self.step([chunk], {}).values()
        self.state.remove_request(-1)
        if isinstance(result, Exception):
            raise SetupError(str(result))

    def step(self, chunks: Sequence[Chunk], media: Mapping[bytes, Tensor]) -> Results:
        """Writes the chunks' KV. Returns a result for each chunk with a draw."""
        drawing, logits = self.compute(chunks, media)
        return {
            chunk.sequence_id: sample_after(chunk, row, self._rules)
            for chunk, row in zip(drawing, logits.numpy(), strict=True)
        }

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
        """For Chunk.adapter. Safe to call from any thread."""
        return self.kernels.adapt(read_low_ranks(part))

    def copy_slot(self, source: int | None, target: int) -> None:
        self.decoder.copy_slot(source, target)

    def state_frames(self, holding: Holding) -> int:
        """How many frames follow the KV, when a sequence moves to another replica."""
        return len(holding.cross_table) + self._slot_layers

    def read_frame(self, holding: Holding, start: int) -> Tensor:
        """A block of KV from this position on; past the tokens, one frame of state.

        Safe to call from any thread, since no step writes to a sequence that is handed over.
        """
        if start < holding.tokens:
            tokens = min(BLOCK_TOKENS, holding.tokens - start)
            return self.decoder.read_block(holding.block_table[start // BLOCK_TOKENS], tokens)
        if (index := start - holding.tokens) < len(holding.cross_table):
            return self.decoder.read_block(holding.cross_table[index], BLOCK_TOKENS)
        return self.decoder.caches.states[holding.slot, index - len(holding.cross_table)].cpu()

    def write_frame(self, holding: Holding, start: int, frame: Tensor) -> None:
        """The reverse. Raises ValueError or IndexError for a frame that does not fit."""
        if start < holding.tokens:
            self.decoder.write_block(holding.block_table[start // BLOCK_TOKENS], frame)
        elif (index := start - holding.tokens) < len(holding.cross_table):
            self.decoder.write_block(holding.cross_table[index], frame)
        else:
            self.decoder.write_slot(holding.slot, index - len(holding.cross_table), frame)
