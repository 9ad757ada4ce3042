"""A CLIP tower up to the layer that LLaVA reads, and LLaVA's projector."""

from collections.abc import Sequence

from torch import Tensor

from triptych.runners.layers import tower
from triptych.runners.layers.clip import ClipEmbedding
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.llava.family import Llava


class ClipVisionTower:
    def __init__(self, family: Llava, weights: WeightLoader) -> None:
        config = family.processor.tower_config
        vision = weights.at("model.vision_tower")
        block = tower.BlockConfig.read(config)
        width = block.hidden
        self._embed = ClipEmbedding(config, family.processor.image_options, vision)
        layers = vision.layers("encoder.layers", config["num_hidden_layers"])
        depth = family.config["vision_feature_layer"] % (len(layers) + 1)
        self._blocks = [tower.BlockNames().load(layer, block) for layer in layers[:depth]]
        projector = weights.at("model.multi_modal_projector")
        activation = activation_named(family.config["projector_hidden_act"])
        outputs = family.decoder.hidden
        self._up = projector.sensitive_linear("linear_1", outputs, width, activation=activation)
        self._down = projector.sensitive_linear("linear_2", outputs, outputs)

    def encode(self, units: Sequence[Tensor], run: tower.EncoderPass) -> Sequence[Tensor]:
        tiles = len(units)
        length = self._embed.length
        hidden = self._embed.embed(units, run)
        hidden = run.blocks(hidden, self._blocks, tower.varlen_segments([length] * tiles))
        features = hidden.view(tiles, length, -1)[:, 1:].flatten(0, 1)
        return run.linear(run.linear(features, self._up), self._down).chunk(tiles)
