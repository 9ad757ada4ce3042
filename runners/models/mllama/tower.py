"""Mllama's tower, which always has its full number of tiles, and its projector."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.backends.paged_kv import Segment
from triptych.runners.interface.request import blocks_for
from triptych.runners.layers.tower import BlockNames, EncoderBlock, EncoderPass, PixelNormalizer
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.mllama.processor import MllamaProcessor

NAMES = BlockNames(out="self_attn.o_proj", norms=("input_layernorm", "post_attention_layernorm"))


class MllamaVisionTower:
    def __init__(self, processor: MllamaProcessor, weights: WeightLoader) -> None:
        config, options, ratios = processor.tower_config, processor.image_options, processor.ratios
        tower = weights.at("model.vision_model")
        self._pixels, self._ratios = PixelNormalizer(options, weights.kernels.device), ratios
        self._tile, self._tiles, self._patch = (
            config[k] for k in ("image_size", "max_num_tiles", "patch_size")
        )
        self._embed = tower.linear("patch_embedding", sensitive=True)
        self._class = tower.floats("class_embedding")
        self._before, self._after = (
            tower.floats(f"{at}.embedding.weight") * tower.gate(f"{at}.gate")
            for at in ("pre_tile_positional_embedding", "post_tile_positional_embedding")
        )
        positions = tower.at("gated_positional_embedding")
        self._gate, self._by_tile = positions.gate("gate"), positions.keep("tile_embedding.weight")
        self._by_patch = positions.floats("embedding") * (1 - self._gate)
        self._norms = [tower.norm(name, 1e-5) for name in ("layernorm_pre", "layernorm_post")]

        def block(at: WeightLoader) -> EncoderBlock:
            activation = activation_named(config["hidden_act"])
            loaded = NAMES.load(at, config["attention_heads"], config["norm_eps"], activation)
            gates = [at.gate(name) if name in at else 1.0 for name in ("gate_attn", "gate_ffn")]
            return replace(loaded, factors=gates)

        self._local, self._global = (
            [block(tower.at(f"{name}.layers.{i}")) for i in range(config[depth])]
            for name, depth in (
                ("transformer", "num_hidden_layers"),
                ("global_transformer", "num_global_layers"),
            )
        )
        self._ends = [index + 1 for index in config["intermediate_layers_indices"]]
        self._project = weights.linear("model.multi_modal_projector", sensitive=True)

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        return [self._encode(unit, run) for unit in units]

    def _encode(self, unit: Tensor, run: EncoderPass) -> Tensor:
        tile, tiles, (length, width) = self._tile, self._tiles, self._by_patch.shape
        rows, columns = unit.shape[0] // tile, unit.shape[1] // tile
        ratio, real = self._ratios.index((rows, columns)) + 1, rows * columns * length
        own = unit.view(rows, tile, columns, tile, 3).transpose(1, 2).flatten(0, 1)
        patches = run.linear(self._pixels.patches(own, self._patch), self._embed).view(
            len(own), -1, width
        )
        grid = functional.pad(patches, (0, 0, 0, 0, 0, tiles - len(own)))
        grid = grid + self._before[ratio].view(tiles, 1, width)
        grid = torch.cat([self._class.expand(tiles, 1, -1), grid], dim=1) + self._by_patch
        grid += self._gate * self._by_tile[ratio].view_as(grid).float()

        # Each tile is padded to a multiple of 8 rows. Those go last, and take part as they do in
        # transformers: a real row sees all rows, and any other sees the real ones.
        spare = -length % 8
        hidden = functional.pad(
            run.normalize(grid.flatten(0, 1), self._norms[0]), (0, 0, 0, tiles * spare)
        )
        table = range(blocks_for(total := len(hidden)))
        segments = [Segment(0, real, table, range(total)), Segment(real, total, table, range(real))]
        taps = []
        for start, end in zip([0, *self._ends], self._ends, strict=False):
            taps.append(run.blocks(hidden, self._local[start:end], segments).clone())
        hidden = run.normalize(
            run.blocks(hidden, self._local[self._ends[-1] :], segments), self._norms[1]
        )
        after = self._after[ratio].view(tiles, width)
        hidden += torch.cat([after.repeat_interleave(count, 0) for count in (length, spare)])
        run.blocks(hidden, self._global, segments)
        features = torch.cat([hidden, torch.stack(taps, dim=-1).flatten(1)], dim=1)
        return run.linear(features[: tiles * length], self._project)
