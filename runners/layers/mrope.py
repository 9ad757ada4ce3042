"""M-RoPE, in which a token has a time, a row and a column; and features for the first layers."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from triptych.runners.kernels.interface import Program, Scale
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.model_state import Media, ModelState
from triptych.runners.layers.workspace import Workspace
from triptych.runners.request import Chunk, Item, Unit
from triptych.runners.weights import Weights

Positions = NDArray[np.int64]  # [3, tokens]


class Level:
    """Adds one level of the tower's features, after a layer."""

    row_local = False

    def __init__(self, index: int) -> None:
        self._name = f"level {index}"

    def record(self, program: Program, work: Workspace) -> None:
        features = work.input(self._name, work.hidden.shape[1])
        program.scale(features, Scale(), work.hidden, add=work.hidden)


class MropeState(ModelState):
    """An embedding is the decoder's input and then each level, side by side."""

    def __init__(self, config: DecoderConfig, weights: Weights, levels: int, interleaved: bool):
        super().__init__(config, weights)
        self._levels = levels
        sections, half = config.rope["mrope_section"], config.rotary_dim // 2
        axes = np.repeat(range(3), sections)
        if interleaved:
            axes = np.array([i % 3 if i < 3 * sections[i % 3] else 0 for i in range(half)])
        self._axes = weights.kernels.integers(np.tile(axes, 2))  # For each column of a rotation.
        self._positions: dict[int, Positions] = {}

    def add_request(self, sequence_id: int, items: Sequence[Item]) -> None:
        super().add_request(sequence_id, items)
        self._positions[sequence_id] = positions_of(items)

    def remove_request(self, sequence_id: int) -> None:
        super().remove_request(sequence_id)
        del self._positions[sequence_id]

    def embedding_shape(self, unit: Unit) -> tuple[int, ...]:
        return unit.rows, self.config.hidden * (1 + self._levels)

    def fill_media(self, chunks: Sequence[Chunk], media: Media, work: Workspace) -> None:
        levels = [work.inputs[f"level {index}"] for index in range(self._levels)]
        for level in levels:
            level[: sum(len(chunk.tokens) for chunk in chunks)] = 0
        for _, unit, own, rows in self.overlaps(chunks):
            parts = media[unit.mm_hash][own].chunk(1 + self._levels, dim=1)
            for target, part in zip([work.hidden, *levels], parts, strict=True):
                target[rows] = part

    def fill_positions(self, chunks: Sequence[Chunk], rows: int, work: Workspace) -> None:
        parts = [positions_at(self._positions[c.sequence_id], c.start, c.end) for c in chunks]
        positions = np.concatenate(parts, axis=1)
        table = self.rotations.up_to(int(positions.max()) + 1)
        index = self.kernels.integers(positions.T).index_select(1, self._axes)
        torch.gather(table, 0, index, out=work.inputs["rotation"][:rows])


def positions_at(known: Positions, start: int, end: int) -> Positions:
    tokens, last = np.arange(start, end), known.shape[1] - 1
    positions: Positions = known[:, np.minimum(tokens, last)] + np.maximum(tokens - last, 0)
    return positions


def positions_of(items: Sequence[Item]) -> Positions:
    """Up to the first token after the media. From there on, all three axes count up together."""
    parts, token, position = [], 0, 0
    for item in items:
        rows, columns, *times = item.layout
        for run in [item.units] if times else [(unit,) for unit in item.units]:
            text = run[0].start - token
            axes = np.meshgrid(times or [0], range(rows), range(columns), indexing="ij")
            parts.append(np.tile(position + np.arange(text), (3, 1)))
            parts.append(np.stack(axes).reshape(3, -1) + position + text)
            token, position = run[-1].end, int(parts[-1].max()) + 1
    return np.concatenate([*parts, np.full((3, 1), position)], axis=1)
