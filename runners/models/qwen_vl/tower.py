"""The Qwen-VL towers. Rows go in squares of patches that later merge."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.backends.interface import Activation
from triptych.runners.layers.patches import PixelNormalizer, grid_rotation
from triptych.runners.layers.rope import inverse_frequencies
from triptych.runners.layers.tower import BlockConfig, BlockNames, EncoderPass, varlen_segments
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.qwen_vl.family import Qwen25Vl

EPSILON = 1e-6
THETA = 10_000.0
NAMES = BlockNames("attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2", ("norm1", "norm2"))


class _PatchMerger:
    """Projects each square of patches to one token."""

    def __init__(
        self, config: dict[str, Any], weights: WeightLoader, names: str, deepstack: bool = False
    ) -> None:
        """A DeepStack merger normalizes a whole square, and any other each patch."""
        norm, up, down = names.split()
        self._patches = config["spatial_merge_size"] ** 2
        width = config["hidden_size"] * self._patches
        self._norm = weights.norm(norm, width if deepstack else config["hidden_size"], EPSILON)
        self._up = weights.sensitive_linear(up, width, width, activation=Activation.GELU)
        self._down = weights.sensitive_linear(down, config["out_hidden_size"], width)

    def __call__(self, hidden: Tensor, run: EncoderPass) -> Tensor:
        normed = run.normalize(hidden.view(-1, len(self._norm.gain)), self._norm)
        squares = normed.view(len(hidden) // self._patches, -1)
        return run.linear(run.linear(squares, self._up), self._down)


class _Tower:
    """What every generation of tower has: a patch embedding, 2D RoPE, blocks and a merger."""

    names = NAMES
    merger_names = "ln_q mlp.0 mlp.2"
    activation: Activation | None = None  # With None, the config names it.

    def __init__(self, family: Qwen25Vl, weights: WeightLoader) -> None:
        config = self._sizes(family.processor.tower_config)
        visual = weights.at("model.visual")
        self._patch = config["patch_size"]
        self._merge = config["spatial_merge_size"]
        self._pair = config["temporal_patch_size"]
        self._pixels = PixelNormalizer(family.processor.image_options, weights.kernels.device)
        width = config["hidden_size"]
        heads = config["num_heads"]
        kernel = config["in_channels"], self._pair, self._patch, self._patch
        self._embed = visual.sensitive_linear("patch_embed.proj", width, *kernel)
        self._frequencies = inverse_frequencies(THETA, width // heads // 2)
        activation = self.activation or activation_named(config["hidden_act"])
        block = BlockConfig(width, config["intermediate_size"], heads, EPSILON, activation)
        layers = visual.layers("blocks", config["depth"], family.deepstack_layers)
        self._blocks = [self.names.load(layer, block) for layer in layers]
        self._merger = _PatchMerger(config, visual.at("merger"), self.merger_names)

    def _sizes(self, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the tower's config under the keys of the later generations."""
        return config

    def _grid(self, unit: Tensor) -> tuple[int, int]:
        return unit.shape[1] // self._patch, unit.shape[2] // self._patch

    def _in_squares(self, grid: Tensor) -> Tensor:
        """Turns [rows, columns, ...] into a row for each patch, square by square."""
        rows, columns = grid.shape[:2]
        merge = self._merge
        squares = grid.reshape(rows // merge, merge, columns // merge, merge, -1)
        return squares.transpose(1, 2).reshape(rows * columns, -1)

    def _patches(self, units: Sequence[Tensor], order: Tensor | None = None) -> Tensor:
        """Returns a row for each patch, square by square or in `order`.

        The pixels are put in place as bytes, which are a quarter the size of their values.
        """
        patch = self._patch
        merge = self._merge
        counts = [math.prod(self._grid(unit)) for unit in units]
        patches = units[0].new_empty(sum(counts), 3, self._pair, patch * patch)
        for unit, own in zip(units, torch.split(patches, counts), strict=True):
            rows, columns = (side // merge for side in self._grid(unit))
            squares = unit.view(-1, rows, merge, patch, columns, merge, patch, 3)
            squares = squares.permute(1, 4, 2, 5, 7, 0, 3, 6)
            own.copy_(squares.reshape(len(own), 3, len(unit), -1))  # A lone picture is repeated.
        patches = patches.flatten(2) if order is None else patches.flatten(2).index_select(0, order)
        return self._pixels.normalize(patches.transpose(1, 2)).transpose(1, 2).flatten(1)

    def _coordinates(self, unit: Tensor) -> Tensor:
        """Returns each patch's row and column, on the host."""
        axes = torch.meshgrid(*map(torch.arange, self._grid(unit)), indexing="ij")
        return self._in_squares(torch.stack(axes, dim=-1))


class Qwen2VisionTower(_Tower):
    """Qwen2-VL's tower. Its config's `hidden_size` is the decoder's."""

    names = replace(NAMES, up="mlp.fc1", down="mlp.fc2")

    def _sizes(self, config: dict[str, Any]) -> dict[str, Any]:
        return config | {
            "hidden_size": config["embed_dim"],
            "intermediate_size": int(config["embed_dim"] * config["mlp_ratio"]),
            "out_hidden_size": config["hidden_size"],
        }

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        coords = list(map(self._coordinates, units))
        hidden = run.linear(self._patches(units), self._embed)
        rotation = grid_rotation(torch.cat(coords), self._frequencies, run.kernels)
        lengths = [len(own) for own in coords]
        run.blocks(hidden, self._blocks, varlen_segments(lengths), rotation)
        return torch.split(self._merger(hidden, run), [n // self._merge**2 for n in lengths])


class Qwen25VisionTower(_Tower):
    """Qwen2.5-VL's tower. Most layers attend within windows, so rows are sorted by window."""

    names = replace(NAMES, up="mlp.gate_proj mlp.up_proj", down="mlp.down_proj")
    activation = Activation.SWIGLU

    def __init__(self, family: Qwen25Vl, weights: WeightLoader) -> None:
        super().__init__(family, weights)
        config = family.processor.tower_config
        self._window = config["window_size"] // self._patch // self._merge * self._merge
        self._blocks = [
            replace(block, windowed=index not in config["fullatt_block_indexes"])
            for index, block in enumerate(self._blocks)
        ]

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        coords = list(map(self._coordinates, units))
        keys = [
            (i << 40) + ((p[:, 0] // self._window) << 20) + p[:, 1] // self._window
            for i, p in enumerate(coords)
        ]
        windows, order = torch.cat(keys).sort(stable=True)
        lengths = [len(own) for own in coords]
        square = self._merge**2
        patches = self._patches(units, run.kernels.integers(order))
        hidden = run.linear(patches, self._embed)
        rotation = grid_rotation(torch.cat(coords)[order], self._frequencies, run.kernels)
        sizes = windows.unique_consecutive(return_counts=True)[1].tolist()  # type: ignore[no-untyped-call]
        run.blocks(hidden, self._blocks, varlen_segments(lengths), rotation, varlen_segments(sizes))
        merged = self._merger(hidden, run)[run.kernels.integers(order[::square].argsort())]
        return torch.split(merged, [length // square for length in lengths])


class Qwen3VisionTower(_Tower):
    """Qwen3-VL's tower. Some earlier layers give DeepStack features, each through a merger."""

    merger_names = "norm linear_fc1 linear_fc2"

    def __init__(self, family: Qwen25Vl, weights: WeightLoader) -> None:
        super().__init__(family, weights)
        config = family.processor.tower_config
        visual = weights.at("model.visual")
        length = config["num_position_embeddings"]
        taps = family.deepstack_layers
        table = visual.float32("pos_embed.weight", length, config["hidden_size"])
        self._positions = torch.unflatten(table.T, 1, (round(length**0.5), -1))[None]
        self._mergers = [
            _PatchMerger(config, merger, self.merger_names, deepstack=True)
            for merger in visual.layers("deepstack_merger_list", len(taps))
        ]
        self._mergers.append(self._merger)
        self._ends = [*(tap + 1 for tap in taps), len(self._blocks)]

    def _learned_positions(self, unit: Tensor) -> Tensor:
        grid = functional.interpolate(self._positions, self._grid(unit), None, "bilinear", True)
        return self._in_squares(grid[0].permute(1, 2, 0))

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        coords = list(map(self._coordinates, units))
        learned = torch.cat(list(map(self._learned_positions, units)))
        hidden = run.linear(self._patches(units), self._embed, learned)
        rotation = grid_rotation(torch.cat(coords), self._frequencies, run.kernels)
        lengths = [len(p) for p in coords]
        features = []
        for start, end, merger in zip([0, *self._ends], self._ends, self._mergers, strict=False):
            run.blocks(hidden, self._blocks[start:end], varlen_segments(lengths), rotation)
            features.append(merger(hidden, run))
        joined = torch.cat([features[-1], *features[:-1]], dim=1)
        return torch.split(joined, [length // self._merge**2 for length in lengths])
