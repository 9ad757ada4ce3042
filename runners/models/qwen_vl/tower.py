"""The towers of Qwen2.5-VL and Qwen3-VL. Rows go in squares of patches that later merge."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.backends.interface import Activation
from triptych.runners.layers.tower import BlockNames, EncoderPass, PixelNormalizer, varlen_segments
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.qwen_vl.processor import Qwen25VlProcessor

EPSILON, THETA = 1e-6, 10_000.0
NAMES = BlockNames("attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2", ("norm1", "norm2"))


class _PatchMerger:
    def __init__(self, weights: WeightLoader, norm: str, up: str, down: str, merge: int) -> None:
        self._norm, self._patches = weights.norm(norm, EPSILON), merge**2
        self._up = weights.linear(up, None, Activation.GELU, sensitive=True)
        self._down = weights.linear(down, sensitive=True)

    def __call__(self, hidden: Tensor, run: EncoderPass) -> Tensor:
        """Its norm is over a patch, or over a square of them."""
        normed = run.normalize(hidden.view(-1, len(self._norm.gain)), self._norm)
        squares = normed.view(len(hidden) // self._patches, -1)
        return run.linear(run.linear(squares, self._up), self._down)


class _Tower:
    def __init__(self, processor: Qwen25VlProcessor, weights: WeightLoader) -> None:
        config = processor.tower_config
        self._patch, self._merge = config["patch_size"], config["spatial_merge_size"]
        self._pair, self._device = config["temporal_patch_size"], weights.kernels.device
        self._pixels = PixelNormalizer(processor.image_options, self._device)
        self._embed = weights.linear("patch_embed.proj", sensitive=True)
        half = config["hidden_size"] // config["num_heads"] // 2
        self._frequencies = 1.0 / THETA ** (torch.arange(0, half, 2).float() / half)

    def _grid(self, unit: Tensor) -> tuple[int, int]:
        return unit.shape[1] // self._patch, unit.shape[2] // self._patch

    def _in_squares(self, grid: Tensor) -> Tensor:
        """[rows, columns, ...] to a row for each patch."""
        rows, columns, merge = *grid.shape[:2], self._merge
        squares = grid.reshape(rows // merge, merge, columns // merge, merge, -1)
        return squares.transpose(1, 2).reshape(rows * columns, -1)

    def _patches(self, unit: Tensor) -> Tensor:
        (rows, columns), patch = self._grid(unit), self._patch
        pixels = self._pixels.normalize(unit).view(-1, rows, patch, columns, patch, 3)
        pixels = pixels.expand(self._pair, -1, -1, -1, -1, -1)
        return self._in_squares(pixels.permute(1, 3, 5, 0, 2, 4))

    def _places(self, unit: Tensor) -> Tensor:
        """Each patch's row and column, on the host."""
        axes = torch.meshgrid(*map(torch.arange, self._grid(unit)), indexing="ij")
        return self._in_squares(torch.stack(axes, dim=-1))

    def _rotation(self, places: Tensor, run: EncoderPass) -> Tensor:
        angles = (places[:, :, None] * self._frequencies).flatten(1)
        return run.kernels.upload(
            torch.cat([angles.cos(), angles.sin()], dim=1).to(run.kernels.dtype)
        )


class Qwen25VisionTower(_Tower):
    """Most layers attend within windows, so the rows are put in the windows' order."""

    def __init__(self, processor: Qwen25VlProcessor, weights: WeightLoader) -> None:
        config = processor.tower_config
        super().__init__(processor, weights)
        self._window = config["window_size"] // self._patch // self._merge * self._merge
        names = replace(NAMES, up="mlp.gate_proj mlp.up_proj", down="mlp.down_proj")
        self._blocks = [
            replace(
                names.load(
                    weights.at(f"blocks.{i}"), config["num_heads"], EPSILON, Activation.SWIGLU
                ),
                windowed=i not in config["fullatt_block_indexes"],
            )
            for i in range(config["depth"])
        ]
        self._merger = _PatchMerger(weights.at("merger"), "ln_q", "mlp.0", "mlp.2", self._merge)

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        places = list(map(self._places, units))
        keys = [
            (i << 40) + ((p[:, 0] // self._window) << 20) + p[:, 1] // self._window
            for i, p in enumerate(places)
        ]
        windows, order = torch.cat(keys).sort(stable=True)
        lengths, square = [len(own) for own in places], self._merge**2
        patches = torch.cat(list(map(self._patches, units)))[run.kernels.integers(order)]
        hidden = run.linear(patches, self._embed)
        rotation = self._rotation(torch.cat(places)[order], run)
        sizes = windows.unique_consecutive(return_counts=True)[1].tolist()  # type: ignore[no-untyped-call]
        run.blocks(hidden, self._blocks, varlen_segments(lengths), rotation, varlen_segments(sizes))
        merged = self._merger(hidden, run)[run.kernels.integers(order[::square].argsort())]
        return torch.split(merged, [length // square for length in lengths])


class Qwen3VisionTower(_Tower):
    """Besides its last layer, some earlier ones give features, each through its own merger."""

    def __init__(self, processor: Qwen25VlProcessor, weights: WeightLoader) -> None:
        config = processor.tower_config
        super().__init__(processor, weights)
        table = weights.floats("pos_embed.weight")
        self._positions = torch.unflatten(table.T, 1, (round(len(table) ** 0.5), -1))[None]
        shape = config["num_heads"], EPSILON, activation_named(config["hidden_act"])
        self._blocks = [
            NAMES.load(weights.at(f"blocks.{i}"), *shape) for i in range(config["depth"])
        ]
        taps = config.get("deepstack_visual_indexes", [])
        names = [*(f"deepstack_merger_list.{i}" for i in range(len(taps))), "merger"]
        parts = "norm", "linear_fc1", "linear_fc2", self._merge
        self._mergers = [_PatchMerger(weights.at(name), *parts) for name in names]
        self._ends = [*(tap + 1 for tap in taps), len(self._blocks)]

    def _learned_positions(self, unit: Tensor) -> Tensor:
        grid = functional.interpolate(self._positions, self._grid(unit), None, "bilinear", True)
        return self._in_squares(grid[0].permute(1, 2, 0))

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        places, learned = list(map(self._places, units)), list(map(self._learned_positions, units))
        hidden = run.linear(
            torch.cat(list(map(self._patches, units))), self._embed, torch.cat(learned)
        )
        rotation, lengths = self._rotation(torch.cat(places), run), [len(p) for p in places]
        features = []
        for start, end, merger in zip([0, *self._ends], self._ends, self._mergers, strict=False):
            run.blocks(hidden, self._blocks[start:end], varlen_segments(lengths), rotation)
            features.append(merger(hidden, run))
        joined = torch.cat([features[-1], *features[:-1]], dim=1)
        return torch.split(joined, [length // self._merge**2 for length in lengths])
