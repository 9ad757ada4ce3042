"""Mllama's tower, and its projector. docs/mllama.md says where they depart from transformers.

The tower always works on its full number of tiles, but only the picture's own are returned.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.backends.paged_batch import Segment
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.request import blocks_for
from triptych.runners.layers.patches import PatchEmbedding
from triptych.runners.layers.tower import BlockConfig, BlockNames, EncoderBlock, EncoderPass
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.mllama.family import Mllama

NAMES = BlockNames(out="self_attn.o_proj", norms=("input_layernorm", "post_attention_layernorm"))


def _load_block(layer: WeightLoader, config: BlockConfig) -> EncoderBlock:
    gates = [layer.tanh_gate(name) if name in layer else 1.0 for name in ("gate_attn", "gate_ffn")]
    return replace(NAMES.load(layer, config), factors=gates)


class MllamaVisionTower:
    def __init__(self, family: Mllama, weights: WeightLoader) -> None:
        processor = family.processor
        config = processor.tower_config
        vision = weights.at("model.vision_model")
        self._embed = PatchEmbedding(config, processor.image_options, vision)
        self._tile = processor.tile
        self._tiles = processor.tiles
        self._ratios = processor.ratios
        width = config["hidden_size"]
        length = processor.tile_rows
        self._class = vision.float32("class_embedding", width)
        ratio_ids = len(config.get("supported_aspect_ratios") or self._ratios) + 1
        self._before, self._after = (
            at.float32("embedding.weight", ratio_ids, self._tiles * width) * at.tanh_gate("gate")
            for at in (vision.at(f"{when}_tile_positional_embedding") for when in ("pre", "post"))
        )
        positions = vision.at("gated_positional_embedding")
        values = self._tiles * length * width
        self._gate = positions.tanh_gate("gate")
        self._by_tile = positions.tensor("tile_embedding.weight", ratio_ids, values)
        self._by_patch = positions.float32("embedding", length, width) * (1 - self._gate)
        self._norms = [vision.norm(f"layernorm_{when}", width, 1e-5) for when in ("pre", "post")]

        sizes = width, config["intermediate_size"], config["attention_heads"]
        block = BlockConfig(*sizes, config["norm_eps"], activation_named(config["hidden_act"]))
        taps = config["intermediate_layers_indices"]
        features = config["vision_output_dim"]
        layers = vision.layers("transformer.layers", config["num_hidden_layers"], taps)
        self._local = [_load_block(layer, block) for layer in layers]
        layers = vision.layers("global_transformer.layers", config["num_global_layers"])
        self._global = [_load_block(layer, block) for layer in layers]
        self._taps = sorted(taps)  # The projector also reads these layers' inputs.
        self._project = weights.sensitive_linear(
            "model.multi_modal_projector", family.decoder.hidden, features
        )
        if features != width * (len(taps) + 1):
            raise SetupError(f"intermediate_layers_indices {taps} do not give {features} features")

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        return [self._encode(unit, run) for unit in units]

    def _encode(self, unit: Tensor, run: EncoderPass) -> Tensor:
        tile = self._tile
        tiles = self._tiles
        length, width = self._by_patch.shape
        rows = unit.shape[0] // tile
        columns = unit.shape[1] // tile
        ratio = self._ratios.index((rows, columns)) + 1
        real = rows * columns * length
        pixels = unit.view(rows, tile, columns, tile, 3).transpose(1, 2).flatten(0, 1)
        patches = run.linear(self._embed.patches(pixels), self._embed.weight)
        grid = patches.view(len(pixels), -1, width)
        grid = functional.pad(grid, (0, 0, 0, 0, 0, tiles - len(pixels)))
        grid = grid + self._before[ratio].view(tiles, 1, width)
        grid = torch.cat([self._class.expand(tiles, 1, -1), grid], dim=1) + self._by_patch
        grid += self._gate * self._by_tile[ratio].view_as(grid).float()

        # Each tile is padded to a multiple of 8 rows. Those go last, and take part as they do in
        # Meta's code: a real row sees all rows, and any other sees the real ones.
        padding = -length % 8
        hidden = run.normalize(grid.flatten(0, 1), self._norms[0])
        hidden = functional.pad(hidden, (0, 0, 0, tiles * padding))
        total = len(hidden)
        table = range(blocks_for(total))
        segments = [Segment(0, real, table, range(total)), Segment(real, total, table, range(real))]
        taps = []
        for start, end in itertools.pairwise([0, *self._taps]):
            taps.append(run.blocks(hidden, self._local[start:end], segments).clone())
        hidden = run.blocks(hidden, self._local[self._taps[-1] :], segments)
        hidden = run.normalize(hidden, self._norms[1])
        after = self._after[ratio].view(tiles, width)
        hidden += torch.cat([after.repeat_interleave(count, 0) for count in (length, padding)])
        run.blocks(hidden, self._global, segments)
        features = torch.cat([hidden, torch.stack(taps, dim=-1).flatten(1)], dim=1)
        return run.linear(features[:real], self._project)
