"""The model state of LLaVA-NeXT, whose prompt reads a row of tiles one row of patches at a time."""

import torch
from torch import Tensor

from triptych.runners.interface.request import MediaItem, Unit
from triptych.runners.interface.request_state import Requests
from triptych.runners.layers.model_state import Embeddings, ModelState, scheduled_units
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.workspace import Workspace
from triptych.runners.models.llava.family import LlavaNext


class LlavaNextState(ModelState):
    """Interleaves the tiles of a row, which share one span, and ends each line with a newline."""

    def __init__(self, family: LlavaNext, weights: WeightLoader) -> None:
        super().__init__(family, weights)
        newline = weights.float32("model.image_newline", family.decoder.hidden)
        self._side = family.processor.side
        self._newline = newline.to(weights.kernels.dtype)

    def fill_media(self, batch: Requests, media: Embeddings, workspace: Workspace) -> None:
        for read in scheduled_units(batch, media):
            tile_row = [unit for unit in read.item.units if unit.start == read.unit.start]
            if read.unit is tile_row[0]:
                tiles = [media[tile.mm_hash] for tile in tile_row]
                workspace.hidden[read.rows] = self._span(read.item, read.unit, tiles)[read.part]

    def _span(self, item: MediaItem, first: Unit, tiles: list[Tensor]) -> Tensor:
        top, left, _, width = item.layout
        side = self._side
        tokens = first.end - first.start
        if first is item.units[0]:
            return torch.cat([tiles[0], self._newline.expand(tokens - first.rows, -1)])
        top = top % side if first is item.units[1] else 0
        left %= side
        grid = torch.cat([tile.view(side, side, -1) for tile in tiles], dim=1)
        grid = grid[top : top + tokens // (width + 1), left : left + width]
        return torch.cat([grid, self._newline.expand(len(grid), 1, -1)], dim=1).flatten(0, 1)
