"""A SigLIP tower over square tiles, and the pixel-shuffle projector that follows it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.layers.tower import BlockNames, EncoderPass, PixelNormalizer, varlen_segments
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.idefics3.processor import Idefics3Processor


class SiglipVisionTower:
    """Each square of `factor` patches a side makes one token."""

    def __init__(self, processor: Idefics3Processor, weights: WeightLoader) -> None:
        config, self._factor = processor.tower_config, processor.scale_factor
        tower, epsilon = weights.at("model.vision_model"), config["layer_norm_eps"]
        self._pixels = PixelNormalizer(processor.image_options, weights.kernels.device)
        self._patch = config["patch_size"]
        self._side = processor.tile // self._patch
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

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        tiles, factor, side = len(units), self._factor, self._side // self._factor
        patches = self._pixels.patches(torch.stack(list(units)), self._patch)
        hidden = run.linear(patches, self._embed, add=self._positions.repeat(tiles, 1))
        hidden = run.blocks(hidden, self._blocks, varlen_segments([self._side**2] * tiles))
        squares = run.normalize(hidden, self._norm).view(tiles, side, factor, side, factor, -1)
        shuffled = squares.transpose(2, 3).reshape(tiles * side * side, -1)
        return run.linear(shuffled, self._project).chunk(tiles)


def _position_ids(side: int, trained_side: int) -> Tensor:
    """The learned position of each patch. Float32 rounding here must match transformers'."""
    edges = torch.arange(1 / trained_side, 1.0, 1 / trained_side)
    places = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    cells = torch.bucketize(places, edges, right=True)
    return (cells[:, None] * trained_side + cells).flatten()
