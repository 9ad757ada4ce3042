"""The input of a CLIP tower over square tiles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triptych.runners.layers.patches import PatchEmbedding
from triptych.runners.layers.tower import EncoderPass
from triptych.runners.layers.weight_loader import WeightLoader


class ClipEmbedding:
    def __init__(
        self, config: dict[str, Any], image_options: dict[str, Any], weights: WeightLoader
    ) -> None:
        embeddings = weights.at("embeddings")
        width = config["hidden_size"]
        self._embed = PatchEmbedding(config, image_options, embeddings)
        self.length: int = (config["image_size"] // config["patch_size"]) ** 2 + 1
        self._class = embeddings.float32("class_embedding", width)
        self._positions = embeddings.float32("position_embedding.weight", self.length, width)
        self._norm = weights.norm("pre_layrnorm", width, config["layer_norm_eps"])

    def embed(self, tiles: Sequence[Tensor], run: EncoderPass) -> Tensor:
        """Returns `length` rows for each tile: its class token, and then its patches."""
        patches = run.linear(self._embed.patches(torch.stack(list(tiles))), self._embed.weight)
        by_tile = patches.view(len(tiles), self.length - 1, -1)
        rows = torch.cat([self._class.expand(len(tiles), 1, -1), by_tile], dim=1)
        return run.normalize((rows + self._positions).flatten(0, 1), self._norm)
