"""The towers of SigLIP and SigLIP 2."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.layers.patches import PixelNormalizer
from triptych.runners.layers.siglip import SiglipBlocks, SiglipTower
from triptych.runners.layers.tower import BlockConfig, EncoderPass
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.dual_encoder.family import Siglip
from triptych.runners.models.dual_encoder.towers import DualTowers, TextTower


def load_towers(family: Siglip, weights: WeightLoader) -> DualTowers:
    return DualTowers(SquarePictures(family, weights), _text_tower(family, weights))


def load_naflex_towers(family: Siglip, weights: WeightLoader) -> DualTowers:
    return DualTowers(NaFlexPictures(family, weights), _text_tower(family, weights))


def _text_tower(family: Siglip, weights: WeightLoader) -> TextTower:
    config = family.text_config
    text = weights.at("text_model")
    head = text.sensitive_linear("head", family.read_width(), config["hidden_size"])
    return TextTower(config, text, head, causal=False)


class AttentionPooling:
    """Pools a picture's patches by the attention of one learned query, and then runs an MLP.

    The query is fixed, so it is folded into the keys' weights at load. The values' weights are
    applied after the weighted sum. So no patch needs a key or a value of its own.
    """

    def __init__(self, config: dict[str, Any], weights: WeightLoader) -> None:
        block = BlockConfig.read(config)
        width = block.hidden
        dim = width // block.heads
        matrices = weights.float32("attention.in_proj_weight", 3 * width, width)
        biases = weights.float32("attention.in_proj_bias", 3 * width)
        of_query, of_keys, of_values = matrices.view(3, block.heads, dim, width)
        probe = weights.float32("probe", 1, 1, width).flatten()
        query = of_query @ probe + biases[:width].view(block.heads, dim)
        # The keys' bias adds the same to all of a head's scores, which changes nothing.
        self._scoring = (query[:, :, None] * of_keys).sum(1) * dim**-0.5  # [heads, width]
        self._values = of_values.transpose(1, 2).contiguous()  # [heads, width, dim]
        self._value_bias = biases[2 * width :].clone()
        self._out = weights.sensitive_linear("attention.out_proj", width, width)
        norm = weights.norm("layernorm", width, block.epsilon)
        self._up = weights.linear({"mlp.fc1": (block.intermediate, width)}, norm, block.activation)
        self._down = weights.linear({"mlp.fc2": (width, block.intermediate)})

    def pool(self, pictures: Sequence[Tensor], run: EncoderPass) -> Tensor:
        """Turns each picture's [patches, width] into one row."""
        attended = torch.stack([self._attend(patches.float()) for patches in pictures])
        rows = run.linear(attended + self._value_bias, self._out)
        return run.linear(run.linear(rows, self._up), self._down, add=rows)

    def _attend(self, patches: Tensor) -> Tensor:
        means = (self._scoring @ patches.T).softmax(1) @ patches  # [heads, width]
        return torch.bmm(means[:, None], self._values).flatten()


class SquarePictures:
    def __init__(self, family: Siglip, weights: WeightLoader) -> None:
        config = family.processor.tower_config
        vision = weights.at("vision_model")
        self._tower = SiglipTower(config, family.processor.image_options, vision)
        self._head = AttentionPooling(config, vision.at("head"))

    def __call__(self, pictures: Sequence[Tensor], run: EncoderPass) -> Tensor:
        return self._head.pool(self._tower.encode(pictures, run).chunk(len(pictures)), run)


class NaFlexPictures:
    """Takes pictures of any grid of patches, end to end and unpadded."""

    def __init__(self, family: Siglip, weights: WeightLoader) -> None:
        config = family.processor.tower_config
        vision = weights.at("vision_model")
        embeddings = vision.at("embeddings")
        width = config["hidden_size"]
        self._patch = family.processor.patch
        self._pixels = PixelNormalizer(family.processor.image_options, weights.kernels.device)
        self._embed = embeddings.sensitive_linear("patch_embedding", width, 3 * self._patch**2)
        side = math.isqrt(config["num_patches"])
        positions = embeddings.float32("position_embedding.weight", side * side, width)
        self._positions = positions.view(1, side, side, width).permute(0, 3, 1, 2)
        self._blocks = SiglipBlocks(config, vision)
        self._head = AttentionPooling(config, vision.at("head"))

    def __call__(self, pictures: Sequence[Tensor], run: EncoderPass) -> Tensor:
        patches = [self._patches_of(picture) for picture in pictures]
        positions = torch.cat([self._positions_of(picture) for picture in pictures])
        hidden = run.linear(torch.cat(patches), self._embed, add=positions)
        lengths = [len(own) for own in patches]
        return self._head.pool(torch.split(self._blocks.run(hidden, lengths, run), lengths), run)

    def _patches_of(self, picture: Tensor) -> Tensor:
        """A patch's values go pixel by pixel, where a convolution's go colour by colour."""
        patch = self._patch
        grid = self._pixels.normalize(picture).view(len(picture) // patch, patch, -1, patch * 3)
        return grid.transpose(1, 2).reshape(-1, 3 * patch * patch)

    def _positions_of(self, picture: Tensor) -> Tensor:
        grid = [side // self._patch for side in picture.shape[:2]]
        resized: Tensor = functional.interpolate(
            self._positions, grid, mode="bilinear", antialias=True
        )
        return resized[0].flatten(1).T
