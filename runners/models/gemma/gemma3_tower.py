"""Gemma 3's SigLIP tower, and its projector, which averages squares of patches."""

from collections.abc import Sequence

from torch import Tensor

from triptych.runners.backends.interface import Projection
from triptych.runners.layers import tower
from triptych.runners.layers.siglip import SiglipTower
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.gemma.family import Gemma3


class Gemma3Tower:
    def __init__(self, family: Gemma3, weights: WeightLoader) -> None:
        config = family.config["vision_config"]
        projector = weights.at("model.multi_modal_projector")
        self._tower = SiglipTower(
            config, family.processor.image_options, weights.at("model.vision_tower")
        )
        self._side = int(family.processor.tokens**0.5)
        width = self._tower.width
        self._pooled = config["image_size"] // config["patch_size"] // self._side
        self._norm = projector.norm("mm_soft_emb_norm", width, config["layer_norm_eps"], 1.0)
        matrix = projector.read("mm_input_projection_weight", width, family.decoder.hidden).T
        self._project = weights.kernels.pack(Projection(matrix, least_bits=32))

    def encode(self, units: Sequence[Tensor], run: tower.EncoderPass) -> Sequence[Tensor]:
        squares = self._tower.encode(units, run).view(
            -1, self._pooled, self._side, self._pooled, self._tower.width
        )
        pooled = run.normalize(squares.mean((1, 3)).flatten(0, 1), self._norm)
        return run.linear(pooled, self._project).chunk(len(units))
