"""A SigLIP tower over square tiles, and the pixel-shuffle projector that follows it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.layers import tower
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.idefics3.processor import Idefics3Processor


class SiglipVisionTower:
    """Encodes tiles, and makes one token of each square of `scale_factor` patches a side."""

    def __init__(self, processor: Idefics3Processor, weights: WeightLoader, outputs: int) -> None:
        config, self._factor = processor.tower_config, processor.scale_factor
        vision, block = weights.at("model.vision_model"), tower.BlockConfig.read(config)
        self._pixels = tower.PixelNormalizer(processor.image_options, weights.kernels.device)
        self._patch = patch = config["patch_size"]
        self._side, trained_side = processor.tile // patch, config["image_size"] // patch
        embeddings, width = vision.at("embeddings"), block.hidden
        table = embeddings.float32("position_embedding.weight", trained_side**2, width)
        self._positions = table[_position_ids(self._side, trained_side)]
        kernel = config["num_channels"], patch, patch
        self._embed = embeddings.sensitive_linear("patch_embedding", width, *kernel)
        layers = vision.layers("encoder.layers", config["num_hidden_layers"])
        self._blocks = [tower.BlockNames().load(layer, block) for layer in layers]
        self._norm = vision.norm("post_layernorm", width, block.epsilon)
        connector = weights.at("model.connector.modality_projection")
        self._project = connector.sensitive_linear("proj", outputs, width * self._factor**2)

    def encode(self, units: Sequence[Tensor], run: tower.EncoderPass) -> Sequence[Tensor]:
        tiles, factor, side = len(units), self._factor, self._side // self._factor
        patches = self._pixels.patches(torch.stack(list(units)), self._patch)
        hidden = run.linear(patches, self._embed, add=self._positions.repeat(tiles, 1))
        hidden = run.blocks(hidden, self._blocks, tower.varlen_segments([self._side**2] * tiles))
        squares = run.normalize(hidden, self._norm).view(tiles, side, factor, side, factor, -1)
        shuffled = squares.transpose(2, 3).reshape(tiles * side * side, -1)
        return run.linear(shuffled, self._project).chunk(tiles)


def _position_ids(side: int, trained_side: int) -> Tensor:
    """Returns each patch's learned position. The float32 rounding must match transformers'."""
    edges = torch.arange(1 / trained_side, 1.0, 1 / trained_side)
    coords = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    cells = torch.bucketize(coords, edges, right=True)
    return (cells[:, None] * trained_side + cells).flatten()
