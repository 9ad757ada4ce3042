"""The Pixtral tower, and Mistral 3's projector, which merges squares of patches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.backends.interface import GATED_ACTIVATIONS
from triptych.runners.layers import tower
from triptych.runners.layers.patches import PatchEmbedding, grid_rotation
from triptych.runners.layers.rope import inverse_frequencies
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.mistral3.family import Mistral3

EPSILON = 1e-5
NAMES = tower.BlockNames(
    "attention.q_proj attention.k_proj attention.v_proj",
    "attention.o_proj",
    "feed_forward.gate_proj feed_forward.up_proj",
    "feed_forward.down_proj",
    ("attention_norm", "ffn_norm"),
)


class PixtralTower:
    def __init__(self, family: Mistral3, weights: WeightLoader) -> None:
        config = family.config["vision_config"]
        vision = weights.at("model.vision_tower")
        self._embed = PatchEmbedding(config, family.processor.image_options, vision, "patch_conv")
        self._merge = family.config["spatial_merge_size"]
        width = config["hidden_size"]
        heads = config["num_attention_heads"]
        self._first_norm = vision.norm("ln_pre", width, EPSILON)
        activation = activation_named(config["hidden_act"], GATED_ACTIVATIONS)
        block = tower.BlockConfig(width, config["intermediate_size"], heads, EPSILON, activation)
        layers = vision.layers("transformer.layers", config["num_hidden_layers"])
        self._blocks = [NAMES.load(layer, block) for layer in layers]
        frequencies = inverse_frequencies(config["rope_parameters"]["rope_theta"], width // heads)
        self._frequencies = frequencies.view(-1, 2).T  # Rows and columns take turns at them.

        projector = weights.at("model.multi_modal_projector")
        outputs = family.decoder.hidden
        self._norm = projector.norm("norm", width, family.decoder.epsilon)
        self._merger = projector.sensitive_linear(
            "patch_merger.merging_layer", width, width * self._merge**2
        )
        activation = activation_named(family.config["projector_hidden_act"])
        self._up = projector.sensitive_linear("linear_1", outputs, width, activation=activation)
        self._down = projector.sensitive_linear("linear_2", outputs, outputs)

    def encode(self, units: Sequence[Tensor], run: tower.EncoderPass) -> Sequence[Tensor]:
        grids = [[side // self._embed.patch for side in unit.shape[:2]] for unit in units]
        lengths = [rows * columns for rows, columns in grids]
        patches = torch.cat([self._embed.patches(unit[None]) for unit in units])
        hidden = run.normalize(run.linear(patches, self._embed.weight), self._first_norm)
        coordinates = torch.cat([torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids])
        rotation = grid_rotation(coordinates, self._frequencies, run.kernels)
        run.blocks(hidden, self._blocks, tower.varlen_segments(lengths), rotation)

        parts = zip(torch.split(run.normalize(hidden, self._norm), lengths), grids, strict=True)
        squares = [_squares(part.view(*grid, -1), self._merge) for part, grid in parts]
        merged = run.linear(torch.cat(squares), self._merger)
        return torch.split(
            run.linear(run.linear(merged, self._up), self._down), list(map(len, squares))
        )


def _squares(grid: Tensor, side: int) -> Tensor:
    """Turns [rows, columns, channels] into a row for each square, in a convolution's order."""
    return grid.unfold(0, side, side).unfold(1, side, side).flatten(2).flatten(0, 1)
