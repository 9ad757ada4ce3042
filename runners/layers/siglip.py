"""A SigLIP tower over square tiles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triptych.runners.layers import tower
from triptych.runners.layers.patches import PatchEmbedding
from triptych.runners.layers.weight_loader import WeightLoader


class SiglipBlocks:
    """A tower's blocks and its final norm."""

    def __init__(self, config: dict[str, Any], weights: WeightLoader) -> None:
        block = tower.BlockConfig.read(config)
        layers = weights.layers("encoder.layers", config["num_hidden_layers"])
        self._blocks = [tower.BlockNames().load(layer, block) for layer in layers]
        self._norm = weights.norm("post_layernorm", block.hidden, block.epsilon)

    def run(self, hidden: Tensor, lengths: Sequence[int], run: tower.EncoderPass) -> Tensor:
        """Overwrites `hidden`, which has so many rows of each picture."""
        segments = tower.varlen_segments(lengths)
        return run.normalize(run.blocks(hidden, self._blocks, segments), self._norm)


class SiglipTower:
    def __init__(
        self, config: dict[str, Any], image_options: dict[str, Any], weights: WeightLoader
    ) -> None:
        embeddings = weights.at("embeddings")
        self._embed = PatchEmbedding(config, image_options, embeddings)
        self.width: int = config["hidden_size"]
        length = (config["image_size"] // config["patch_size"]) ** 2
        # A row for each patch of a tile.
        self.positions = embeddings.float32("position_embedding.weight", length, self.width)
        self._blocks = SiglipBlocks(config, weights)

    def encode(self, tiles: Sequence[Tensor], run: tower.EncoderPass) -> Tensor:
        """Returns a row for each patch of each tile."""
        patches = self._embed.patches(torch.stack(list(tiles)))
        hidden = run.linear(patches, self._embed.weight, add=self.positions.repeat(len(tiles), 1))
        return self._blocks.run(hidden, [len(self.positions)] * len(tiles), run)
