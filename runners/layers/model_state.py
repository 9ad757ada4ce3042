"""What is specific to a model within a step, kept out of the runners' shared loop."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from triptych.runners.layers.decoder import DecoderWeights
from triptych.runners.layers.rope import rotation_table
from triptych.runners.request import Chunk, Item, Unit


class ModelState(Protocol):
    def add_request(self, sequence_id: int, items: Sequence[Item]) -> None: ...

    def remove_request(self, sequence_id: int) -> None: ...

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]:
        """What the unit's embedding must look like. Safe to call from any thread."""

    def fill_inputs(
        self, chunks: Sequence[Chunk], media: Mapping[bytes, Tensor], hidden: Tensor
    ) -> None:
        """Writes a row of `hidden` for each token. `media` has every unit that the chunks read."""

    def fill_rotation(self, positions: Tensor, rotation: Tensor) -> None:
        """Writes a row of `rotation` for each position."""


class SpliceState:
    """For models whose media embeddings replace runs of placeholder tokens, under plain RoPE."""

    def __init__(self, weights: DecoderWeights, context_length: int) -> None:
        config = weights.config
        self._embedding = weights.embedding
        self._rotations = rotation_table(config.rope, config.head_dim, context_length)
        self._units: dict[int, list[Unit]] = {}

    def add_request(self, sequence_id: int, items: Sequence[Item]) -> None:
        self._units[sequence_id] = [unit for item in items for unit in item.units]

    def remove_request(self, sequence_id: int) -> None:
        del self._units[sequence_id]

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]:
        return unit.end - unit.start, self._embedding.shape[1]

    def fill_inputs(
        self, chunks: Sequence[Chunk], media: Mapping[bytes, Tensor], hidden: Tensor
    ) -> None:
        tokens = torch.tensor([token for chunk in chunks for token in chunk.tokens])
        hidden.copy_(self._embedding.index_select(0, tokens))
        row = 0
        for chunk in chunks:
            shift = row - chunk.start
            for unit in self._units[chunk.sequence_id]:
                start, end = max(unit.start, chunk.start), min(unit.end, chunk.end)
                if start < end:
                    part = media[unit.mm_hash][start - unit.start : end - unit.start]
                    hidden[start + shift : end + shift] = part
            row += len(chunk.tokens)

    def fill_rotation(self, positions: Tensor, rotation: Tensor) -> None:
        torch.index_select(self._rotations, 0, positions, out=rotation)
