"""For LLaVA-NeXT, whose prompt reads a row of tiles one row of patches at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.model_state import Media, ModelState
from triptych.runners.layers.workspace import Workspace
from triptych.runners.request import Chunk, Item, Unit
from triptych.runners.weights import Weights


class TiledState(ModelState):
    """The tiles of a row share one span."""

    def __init__(self, config: DecoderConfig, weights: Weights, side: int) -> None:
        super().__init__(config, weights)
        self._side, self._newline = (
            side,
            weights.floats("model.image_newline").to(weights.kernels.dtype),
        )

    def fill_media(self, chunks: Sequence[Chunk], media: Media, work: Workspace) -> None:
        for item, unit, own, rows in self.overlaps(chunks):
            band = [other for other in item.units if other.start == unit.start]
            if unit is band[0]:
                work.hidden[rows] = self._span(item, unit, [media[u.mm_hash] for u in band])[own]

    def _span(self, item: Item, first: Unit, tiles: list[Tensor]) -> Tensor:
        (top, left, _, width), side, tokens = item.layout, self._side, first.end - first.start
        if first is item.units[0]:
            return torch.cat([tiles[0], self._newline.expand(tokens - first.rows, -1)])
        top, left = top % side if first is item.units[1] else 0, left % side
        grid = torch.cat([tile.view(side, side, -1) for tile in tiles], dim=1)
        grid = grid[top : top + tokens // (width + 1), left : left + width]
        return torch.cat([grid, self._newline.expand(len(grid), 1, -1)], dim=1).flatten(0, 1)
