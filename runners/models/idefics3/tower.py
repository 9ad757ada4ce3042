"""A SigLIP tower over square tiles, and the pixel-shuffle projector that follows it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.layers import tower
from triptych.runners.layers.siglip import SiglipTower
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.idefics3.family import Idefics3


class SiglipVisionTower:
    """Encodes tiles, and makes one token of each square of `scale_factor` patches a side."""

    def __init__(self, family: Idefics3, weights: WeightLoader) -> None:
        processor = family.processor
        config = processor.tower_config
        self._factor = family.config["scale_factor"]
        self._tower = SiglipTower(config, processor.image_options, weights.at("model.vision_model"))
        self._side, trained_side = (
            n // config["patch_size"] for n in (processor.tile, config["image_size"])
        )
        self._tower.positions = self._tower.positions[_position_ids(self._side, trained_side)]
        width = self._tower.width * self._factor**2
        connector = weights.at("model.connector.modality_projection")
        self._project = connector.sensitive_linear("proj", family.decoder.hidden, width)

    def encode(self, units: Sequence[Tensor], run: tower.EncoderPass) -> Sequence[Tensor]:
        tiles = len(units)
        factor = self._factor
        side = self._side // self._factor
        squares = self._tower.encode(units, run).view(tiles, side, factor, side, factor, -1)
        shuffled = squares.transpose(2, 3).reshape(tiles * side * side, -1)
        return run.linear(shuffled, self._project).chunk(tiles)


def _position_ids(side: int, trained_side: int) -> Tensor:
    """Returns each patch's learned position. The float32 rounding must match transformers'."""
    edges = torch.arange(1 / trained_side, 1.0, 1 / trained_side)
    coords = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    cells = torch.bucketize(coords, edges, right=True)
    return (cells[:, None] * trained_side + cells).flatten()
