"""The Qwen-VL towers. Rows go in squares of patches that later merge."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.backends.interface import Activation
from triptych.runners.layers import tower
from triptych.runners.layers.tower import BlockConfig, BlockNames, EncoderPass, varlen_segments
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.qwen_vl.processor import Qwen25VlProcessor

EPSILON, THETA = 1e-6, 10_000.0
NAMES = BlockNames("attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2", ("norm1", "norm2"))


def _block_config(config: dict[str, Any], activation: Activation) -> BlockConfig:
    sizes = config["hidden_size"], config["intermediate_size"], config["num_heads"]
    return BlockConfig(*sizes, EPSILON, activation)


class _PatchMerger:
    """Projects each square of patches to one token."""

    def __init__(
        self, config: dict[str, Any], weights: WeightLoader, names: str, deepstack: bool = False
    ) -> None:
        """A DeepStack merger normalizes a whole square, and any other each patch."""
        (norm, up, down), self._patches = names.split(), config["spatial_merge_size"] ** 2
        width = config["hidden_size"] * self._patches
        self._norm = weights.norm(norm, width if deepstack else config["hidden_size"], EPSILON)
        self._up = weights.sensitive_linear(up, width, width, activation=Activation.GELU)
        self._down = weights.sensitive_linear(down, config["out_hidden_size"], width)

    def __call__(self, hidden: Tensor, run: EncoderPass) -> Tensor:
        normed = run.normalize(hidden.view(-1, len(self._norm.gain)), self._norm)
        squares = normed.view(len(hidden) // self._patches, -1)
        return run.linear(run.linear(squares, self._up), self._down)


class _Tower:
    """The patch embedding and 2D RoPE that every generation of tower has."""

    def __init__(self, processor: Qwen25VlProcessor, weights: WeightLoader, width: int = 0) -> None:
        config, width = processor.tower_config, width or processor.tower_config["hidden_size"]
        self._patch, self._merge = config["patch_size"], config["spatial_merge_size"]
        self._pair = config["temporal_patch_size"]
        self._pixels = tower.PixelNormalizer(processor.image_options, weights.kernels.device)
        kernel = config["in_channels"], self._pair, self._patch, self._patch
        self._embed = weights.sensitive_linear("patch_embed.proj", width, *kernel)
        half = width // config["num_heads"] // 2
        self._frequencies = 1.0 / THETA ** (torch.arange(0, half, 2).float() / half)

    def _grid(self, unit: Tensor) -> tuple[int, int]:
        return unit.shape[1] // self._patch, unit.shape[2] // self._patch

    def _in_squares(self, grid: Tensor) -> Tensor:
        """Turns [rows, columns, ...] into a row for each patch, square by square."""
        rows, columns, merge = *grid.shape[:2], self._merge
        squares = grid.reshape(rows // merge, merge, columns // merge, merge, -1)
        return squares.transpose(1, 2).reshape(rows * columns, -1)

    def _patches(self, units: Sequence[Tensor], order: Tensor | None = None) -> Tensor:
        """Returns a row for each patch, square by square or in `order`.

        The pixels are put in place as bytes, which are a quarter the size of their values.
        """
        patch, merge = self._patch, self._merge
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

    def _rotation(self, coords: Tensor, run: EncoderPass) -> Tensor:
        angles = (coords[:, :, None] * self._frequencies).flatten(1)
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
        return run.kernels.upload(rotation.to(run.kernels.dtype))


class Qwen2VisionTower(_Tower):
    """Qwen2-VL's tower. Its config's `hidden_size` is the decoder's."""

    def __init__(self, processor: Qwen25VlProcessor, weights: WeightLoader) -> None:
        config, width = processor.tower_config, processor.tower_config["embed_dim"]
        super().__init__(processor, weights, width)
        config = config | {
            "hidden_size": width,
            "intermediate_size": int(width * config["mlp_ratio"]),
            "out_hidden_size": config["hidden_size"],
        }
        names = replace(NAMES, up="mlp.fc1", down="mlp.fc2")
        block = _block_config(config, activation_named(config["hidden_act"]))
        self._blocks = [
            names.load(layer, block) for layer in weights.layers("blocks", config["depth"])
        ]
        self._merger = _PatchMerger(config, weights.at("merger"), "ln_q mlp.0 mlp.2")

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        coords = list(map(self._coordinates, units))
        hidden = run.linear(self._patches(units), self._embed)
        rotation, lengths = self._rotation(torch.cat(coords), run), [len(own) for own in coords]
        run.blocks(hidden, self._blocks, varlen_segments(lengths), rotation)
        return torch.split(self._merger(hidden, run), [n // self._merge**2 for n in lengths])


class Qwen25VisionTower(_Tower):
    """Qwen2.5-VL's tower. Most layers attend within windows, so rows are sorted by window."""

    def __init__(self, processor: Qwen25VlProcessor, weights: WeightLoader) -> None:
        config = processor.tower_config
        super().__init__(processor, weights)
        self._window = config["window_size"] // self._patch // self._merge * self._merge
        names = replace(NAMES, up="mlp.gate_proj mlp.up_proj", down="mlp.down_proj")
        block, full = _block_config(config, Activation.SWIGLU), config["fullatt_block_indexes"]
        self._blocks = [
            replace(names.load(layer, block), windowed=index not in full)
            for index, layer in enumerate(weights.layers("blocks", config["depth"]))
        ]
        self._merger = _PatchMerger(config, weights.at("merger"), "ln_q mlp.0 mlp.2")

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        coords = list(map(self._coordinates, units))
        keys = [
            (i << 40) + ((p[:, 0] // self._window) << 20) + p[:, 1] // self._window
            for i, p in enumerate(coords)
        ]
        windows, order = torch.cat(keys).sort(stable=True)
        lengths, square = [len(own) for own in coords], self._merge**2
        patches = self._patches(units, run.kernels.integers(order))
        hidden = run.linear(patches, self._embed)
        rotation = self._rotation(torch.cat(coords)[order], run)
        sizes = windows.unique_consecutive(return_counts=True)[1].tolist()  # type: ignore[no-untyped-call]
        run.blocks(hidden, self._blocks, varlen_segments(lengths), rotation, varlen_segments(sizes))
        merged = self._merger(hidden, run)[run.kernels.integers(order[::square].argsort())]
        return torch.split(merged, [length // square for length in lengths])


class Qwen3VisionTower(_Tower):
    """Qwen3-VL's tower. Some earlier layers give DeepStack features, each through a merger."""

    def __init__(self, processor: Qwen25VlProcessor, weights: WeightLoader) -> None:
        config = processor.tower_config
        super().__init__(processor, weights)
        length, taps = config["num_position_embeddings"], config.get("deepstack_visual_indexes", [])
        table = weights.float32("pos_embed.weight", length, config["hidden_size"])
        self._positions = torch.unflatten(table.T, 1, (round(length**0.5), -1))[None]
        block = _block_config(config, activation_named(config["hidden_act"]))
        layers = weights.layers("blocks", config["depth"], taps)
        self._blocks = [NAMES.load(layer, block) for layer in layers]
        names = "norm linear_fc1 linear_fc2"
        mergers = weights.layers("deepstack_merger_list", len(taps))
        self._mergers = [_PatchMerger(config, merger, names, deepstack=True) for merger in mergers]
        self._mergers.append(_PatchMerger(config, weights.at("merger"), names))
        self._ends = [*(tap + 1 for tap in taps), len(self._blocks)]

    def _learned_positions(self, unit: Tensor) -> Tensor:
        grid = functional.interpolate(self._positions, self._grid(unit), None, "bilinear", True)
        return self._in_squares(grid[0].permute(1, 2, 0))

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        coords = list(map(self._coordinates, units))
        learned = torch.cat(list(map(self._learned_positions, units)))
        hidden = run.linear(self._patches(units), self._embed, learned)
        rotation, lengths = self._rotation(torch.cat(coords), run), [len(p) for p in coords]
        features = []
        for start, end, merger in zip([0, *self._ends], self._ends, self._mergers, strict=False):
            run.blocks(hidden, self._blocks[start:end], varlen_segments(lengths), rotation)
            features.append(merger(hidden, run))
        joined = torch.cat([features[-1], *features[:-1]], dim=1)
        return torch.split(joined, [length // self._merge**2 for length in lengths])
