"""The Pixtral tower, and Mistral 3's projector, which merges squares of patches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.backends.interface import (
    GATED_ACTIVATIONS,
)
from triptych.runners.interface.errors import SetupError
from triptych.runners.layers import tower
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.mistral3.processor import PixtralProcessor

EPSILON = 1e-5
NAMES = tower.BlockNames(
    "attention.q_proj attention.k_proj attention.v_proj",
    "attention.o_proj",
    "feed_forward.gate_proj feed_forward.up_proj",
    "feed_forward.down_proj",
    ("attention_norm", "ffn_norm"),
)


class PixtralTower:
    def __init__(
        self, processor: PixtralProcessor, weights: WeightLoader, decoder: DecoderConfig
    ) -> None:
        config, vision = processor.config["vision_config"], weights.at("model.vision_tower")
        self._pixels = tower.PixelNormalizer(processor.image_options, weights.kernels.device)
        self._patch, self._merge = config["patch_size"], processor.config["spatial_merge_size"]
        width, heads = config["hidden_size"], config["num_attention_heads"]
        kernel = config["num_channels"], self._patch, self._patch
        self._embed = vision.sensitive_linear("patch_conv", width, *kernel)
        self._first_norm = vision.norm("ln_pre", width, EPSILON)
        if not (activation := GATED_ACTIVATIONS.get(config["hidden_act"])):
            raise SetupError(f"the activation {config['hidden_act']!r} is not supported")
        block = tower.BlockConfig(width, config["intermediate_size"], heads, EPSILON, activation)
        layers = vision.layers("transformer.layers", config["num_hidden_layers"])
        self._blocks = [NAMES.load(layer, block) for layer in layers]
        exponents = torch.arange(0, width // heads, 2).float() / (width // heads)
        frequencies = 1.0 / config["rope_parameters"]["rope_theta"] ** exponents
        self._frequencies = frequencies.view(-1, 2).T  # Rows and columns take turns at them.

        projector, outputs = weights.at("model.multi_modal_projector"), decoder.hidden
        self._norm = projector.norm("norm", width, decoder.epsilon)
        self._merger = projector.sensitive_linear(
            "patch_merger.merging_layer", width, width * self._merge**2
        )
        activation = activation_named(processor.config["projector_hidden_act"])
        self._up = projector.sensitive_linear("linear_1", outputs, width, activation=activation)
        self._down = projector.sensitive_linear("linear_2", outputs, outputs)

    def encode(self, units: Sequence[Tensor], run: tower.EncoderPass) -> Sequence[Tensor]:
        grids = [(len(unit) // self._patch, unit.shape[1] // self._patch) for unit in units]
        lengths = [rows * columns for rows, columns in grids]
        patches = torch.cat([_squares(self._pixels.normalize(unit), self._patch) for unit in units])
        hidden = run.normalize(run.linear(patches, self._embed), self._first_norm)
        coordinates = torch.cat([torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids])
        angles = (coordinates[:, :, None] * self._frequencies).flatten(1)
        rotation = run.kernels.upload(torch.cat([angles.cos(), angles.sin()], 1).to(hidden.dtype))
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
