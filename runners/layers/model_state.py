"""What is specific to a model within a step, kept out of the runners' shared loop."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from triptych.runners.layers.decoder import Decoder
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.rope import Rotations
from triptych.runners.layers.workspace import Workspace
from triptych.runners.request import Chunk, Item, Unit
from triptych.runners.weights import Weights

Media = Mapping[bytes, Tensor]


class ModelState:
    """For media embeddings that replace runs of placeholders, under plain RoPE.

    All that it keeps of a request follows from its items, so any replica can make it again.
    """

    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        self.config, self.kernels = config, weights.kernels
        self._embedding = weights.keep(f"{config.prefix}.embed_tokens.weight")
        self.rotations = Rotations(config, weights.kernels)
        self.items: dict[int, Sequence[Item]] = {}

    def add_request(self, sequence_id: int, items: Sequence[Item]) -> None:
        self.items[sequence_id] = items

    def remove_request(self, sequence_id: int) -> None:
        del self.items[sequence_id]

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]:
        """Safe to call from any thread."""
        return unit.rows, self.config.hidden

    def cross_blocks(self, items: Sequence[Item]) -> int:
        """The blocks that hold these items for cross-attention. Safe to call from any thread."""
        return 0

    def absorb(self, chunk: Chunk, media: Media, decoder: Decoder) -> None:
        """Fills those blocks, for the units that the chunk names."""
        raise TypeError("this model has no cross-attention")

    def fill(self, chunks: Sequence[Chunk], tokens: Tensor, media: Media, work: Workspace) -> None:
        """Writes a row of each input for each token. `media` has every unit that they read."""
        work.hidden[: len(tokens)] = self._embedding.index_select(0, tokens)
        self.fill_media(chunks, media, work)
        self.fill_positions(chunks, len(tokens), work)

    def fill_media(self, chunks: Sequence[Chunk], media: Media, work: Workspace) -> None:
        for _, unit, own, rows in self.overlaps(chunks):
            work.hidden[rows] = media[unit.mm_hash][own]

    def fill_positions(self, chunks: Sequence[Chunk], rows: int, work: Workspace) -> None:
        positions = work.caches.batch.positions[:rows]
        table = self.rotations.up_to(max(chunk.end for chunk in chunks))
        out = work.inputs["rotation"][:rows]
        torch.index_select(table, 0, self.kernels.integers(positions), out=out)

    def overlaps(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Item, Unit, slice, slice]]:
        """Each unit that the step reads, with that part of its span and the step's rows for it."""
        row = 0
        for chunk in chunks:
            shift = row - chunk.start
            for item in self.items[chunk.sequence_id]:
                for unit in item.units if item.units[-1].end > chunk.start else ():
                    start, end = max(unit.start, chunk.start), min(unit.end, chunk.end)
                    if start < end:
                        own = slice(start - unit.start, end - unit.start)
                        yield item, unit, own, slice(start + shift, end + shift)
            row += len(chunk.tokens)
