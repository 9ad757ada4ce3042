"""A CLIP tower up to the layer that LLaVA reads, and LLaVA's projector."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.layers.tower import BlockNames, EncoderPass, PixelNormalizer, varlen_segments
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.llava.processor import LlavaProcessor


class ClipVisionTower:
    def __init__(self, processor: LlavaProcessor, weights: WeightLoader) -> None:
        config, llava, options = processor.tower_config, processor.config, processor.image_options
        tower, epsilon = weights.at("model.vision_tower"), config["layer_norm_eps"]
        self._pixels, self._patch = (
            PixelNormalizer(options, weights.kernels.device),
            config["patch_size"],
        )
        self._embed = tower.linear("embeddings.patch_embedding", sensitive=True)
        self._class = tower.floats("embeddings.class_embedding")
        self._positions = tower.floats("embeddings.position_embedding.weight")
        self._norm = tower.norm("pre_layrnorm", epsilon)
        depth = llava.get("vision_feature_layer", -2) % (config["num_hidden_layers"] + 1)
        shape = config["num_attention_heads"], epsilon, activation_named(config["hidden_act"])
        self._blocks = [
            BlockNames().load(tower.at(f"encoder.layers.{i}"), *shape) for i in range(depth)
        ]
        projector = weights.at("model.multi_modal_projector")
        activation = activation_named(llava.get("projector_hidden_act", "gelu"))
        self._up = projector.linear("linear_1", None, activation, sensitive=True)
        self._down = projector.linear("linear_2", sensitive=True)

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        tiles, (length, width) = len(units), self._positions.shape
        patches = run.linear(
            self._pixels.patches(torch.stack(list(units)), self._patch), self._embed
        )
        rows = torch.cat([self._class.expand(tiles, 1, -1), patches.view(tiles, -1, width)], dim=1)
        hidden = run.normalize((rows + self._positions).flatten(0, 1), self._norm)
        hidden = run.blocks(hidden, self._blocks, varlen_segments([length] * tiles))
        features = hidden.view(tiles, length, width)[:, 1:].flatten(0, 1)
        return run.linear(run.linear(features, self._up), self._down).chunk(tiles)
