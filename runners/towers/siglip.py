"""A SigLIP tower over square tiles, and the pixel-shuffle projector that follows it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triptych.runners.layers.tower import BlockNames, Pass, Pixels, apart
from triptych.runners.weights import Weights, activation_named


class ShuffledSiglip:
    """Each square of `factor` patches a side makes one token."""

    def __init__(
        self, config: dict[str, Any], pixels: Pixels, tile: int, factor: int, weights: Weights
    ) -> None:
        tower, epsilon = weights.at("model.vision_model"), config["layer_norm_eps"]
        self._pixels, self._patch, self._factor = pixels, config["patch_size"], factor
        self._side = tile // self._patch
        table = tower.floats("embeddings.position_embedding.weight")
        self._positions = table[_position_ids(self._side, config["image_size"] // self._patch)]
        self._embed = tower.linear("embeddings.patch_embedding", sensitive=True)
        shape = config["num_attention_heads"], epsilon, activation_named(config["hidden_act"])
        self._blocks = [
            BlockNames().load(tower.at(f"encoder.layers.{index}"), *shape)
            for index in range(config["num_hidden_layers"])
        ]
        self._norm = tower.norm("post_layernorm", epsilon)
        self._project = weights.linear("model.connector.modality_projection.proj", sensitive=True)

    def encode(self, units: Sequence[Tensor], run: Pass) -> Sequence[Tensor]:
        tiles, factor, side = len(units), self._factor, self._side // self._factor
        patches = self._pixels.patches(torch.stack(list(units)), self._patch)
        hidden = run.linear(patches, self._embed, add=self._positions.repeat(tiles, 1))
        hidden = run.blocks(hidden, self._blocks, apart([self._side**2] * tiles))
        squares = run.normalise(hidden, self._norm).view(tiles, side, factor, side, factor, -1)
        shuffled = squares.transpose(2, 3).reshape(tiles * side * side, -1)
        return run.linear(shuffled, self._project).chunk(tiles)


def _position_ids(side: int, trained_side: int) -> Tensor:
    """The learned position of each patch. Float32 rounding here must match transformers'."""
    edges = torch.arange(1 / trained_side, 1.0, 1 / trained_side)
    places = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    cells = torch.bucketize(places, edges, right=True)
    return (cells[:, None] * trained_side + cells).flatten()
