"""A vision tower's input: normalised pixels, their patches, and 2D RoPE."""

from typing import Any

import torch
from torch import Tensor

from triptych.runners.backends.interface import Kernels
from triptych.runners.layers.weight_loader import WeightLoader


class PixelNormalizer:
    """Turns bytes into the values that a tower was trained on."""

    def __init__(self, options: dict[str, Any], device: torch.device) -> None:
        self._scale: float = options["rescale_factor"]
        self._mean = torch.tensor(options["image_mean"], device=device)
        self._deviation = torch.tensor(options["image_std"], device=device)

    def normalize(self, pixels: Tensor) -> Tensor:
        return (
            pixels.to(torch.float32, copy=True)
            .mul_(self._scale)
            .sub_(self._mean)
            .div_(self._deviation)
        )


class PatchEmbedding:
    """The convolution that embeds patches, as a linear `weight` for the rows of `patches`."""

    def __init__(
        self,
        config: dict[str, Any],
        image_options: dict[str, Any],
        weights: WeightLoader,
        module: str = "patch_embedding",
    ) -> None:
        self._pixels = PixelNormalizer(image_options, weights.kernels.device)
        self.patch: int = config["patch_size"]
        kernel = config["num_channels"], self.patch, self.patch
        self.weight = weights.sensitive_linear(module, config["hidden_size"], *kernel)

    def patches(self, tiles: Tensor) -> Tensor:
        """Turns [tiles, height, width, 3] into a row for each patch, in a convolution's order."""
        patch = self.patch
        rows, columns = (side // patch for side in tiles.shape[1:3])
        pixels = self._pixels.normalize(tiles[:, : rows * patch, : columns * patch])
        grid = pixels.view(len(tiles), rows, patch, columns, patch, 3)
        return grid.permute(0, 1, 3, 5, 2, 4).reshape(-1, 3 * patch * patch)


def grid_rotation(coordinates: Tensor, frequencies: Tensor, kernels: Kernels) -> Tensor:
    """Returns Attention.rotation for patches at these coordinates, [patches, 2] on the host."""
    angles = (coordinates[:, :, None] * frequencies).flatten(1)
    return kernels.upload(torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.dtype))
