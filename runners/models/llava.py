"""LLaVA-1.5 and LLaVA-NeXT: a CLIP tower over square tiles, in front of a Llama-like decoder."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from PIL import Image

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.errors import SetupError
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.media import Facts, Kind, Options, Plan, Tower, UnitData, Vision, in_a_row
from triptych.runners.models import processing
from triptych.runners.models.family import NESTED_NAMES, Generator

if TYPE_CHECKING:
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.weights import Weights

PLACEHOLDER = "<image>"
TOWER_DEFAULTS = {
    "model_type": "clip_vision_model",
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-5,
    "hidden_act": "quick_gelu",
}
LONGEST_STRIP = 64  # In tiles. Of a longer one, only the part that is kept gets resized.


class Crop(Vision):
    """A picture is its centre square."""

    placeholders, options = (PLACEHOLDER,), ()
    prefixes = ("model.vision_tower.", "model.multi_modal_projector.")

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = config = checkpoint.config
        self._options = processing.image_options(checkpoint, processing.CLIP)
        self._tower: dict[str, Any] = TOWER_DEFAULTS | config.get("vision_config", {})
        if (kind := self._tower["model_type"]) != TOWER_DEFAULTS["model_type"]:
            raise SetupError(f"a LLaVA with the tower {kind!r} is not supported")
        strategy = config.get("vision_feature_select_strategy", "default")
        if strategy != "default" or not isinstance(config.get("vision_feature_layer", -2), int):
            raise SetupError("only the patches of one vision_feature_layer are supported")
        if config["model_type"] == "llava" and self._options.get("do_pad"):
            raise SetupError("a LLaVA-1.5 processor with do_pad is not supported")
        self._tile: int = self._tower["image_size"]
        self.side: int = self._tile // self._tower["patch_size"]
        self._resample = Image.Resampling(self._options.get("resample", Image.Resampling.BICUBIC))
        self.markers, self.usual_shape = {Kind.IMAGE: PLACEHOLDER}, (self._tile, self._tile, 3)
        self.version = f"llava 1 {processing.normalisation(self._options)}"

    def plan(self, facts: Facts, options: Options) -> Plan:
        short, edge = min(facts.width, facts.height), self._options["size"]["shortest_edge"]
        resized = int(edge * facts.width / short), int(edge * facts.height / short)
        size, tokens = (self._tile, self._tile), self.side**2
        return Plan(facts.kind, size, PLACEHOLDER * tokens, in_a_row(1, tokens), resized=resized)

    def cut(self, pictures: Iterable[Image.Image], plan: Plan) -> Iterator[UnitData]:
        [picture], tile = pictures, self._tile
        left, top = ((side - tile) // 2 for side in plan.resized)
        box = (left, top, left + tile, top + tile)
        if max(plan.resized) <= LONGEST_STRIP * tile:
            yield processing.unit_of(picture.resize(plan.resized, self._resample).crop(box))
        else:
            x, y = picture.width / plan.resized[0], picture.height / plan.resized[1]
            source = (
                box[0] * x,
                box[1] * y,
                min(picture.width, box[2] * x),
                min(picture.height, box[3] * y),
            )
            yield processing.unit_of(picture.resize(plan.size, self._resample, source))

    def patches(self, shape: tuple[int, ...]) -> int:
        return self.side**2 + 1 if shape == self.usual_shape else 0

    def load_tower(self, weights: Weights) -> Tower:
        from triptych.runners.towers.clip import ProjectedClip

        return ProjectedClip(self._tower, self._config, self._options, weights)


class AnyResolution(Crop):
    """All of a picture as one tile, and then a grid of tiles that is read row by row of patches.

    Patches of padding are left out, and so is a tile that has no others. A layout is the top, the
    left, the height and the width of what remains, in patches.
    """

    options = ("max_pixels",)  # type: ignore[assignment]

    def plan(self, facts: Facts, options: Options) -> Plan:
        side, width, height = self.side, facts.width, facts.height
        most = 0 if options.low_detail else options.max_pixels or options.most_pixels
        canvases = [(w, h) for h, w in self._config["image_grid_pinpoints"] if w * h <= most]
        if not canvases:  # The one tile ends in a newline.
            size, tokens = (self._tile, self._tile), side**2 + 1
            return Plan(facts.kind, size, PLACEHOLDER * tokens, [(0, tokens, side**2)], (0,) * 4)

        def merit(canvas: tuple[int, int]) -> tuple[int, int]:
            scale = min(canvas[0] / width, canvas[1] / height)
            return min(int(width * scale) * int(height * scale), width * height), -math.prod(canvas)

        size = max(canvases, key=merit)
        (columns, rows), top, left = (edge // self._tile * side for edge in size), 0, 0
        if width / height > columns / rows:
            top = (rows - int(round(height * (columns / width), 7))) // 2
        else:
            left = (columns - int(round(width * (rows / height), 7))) // 2
        layout = (top, left, rows := rows - 2 * top, columns := columns - 2 * left)
        tokens, units = side**2 + rows * (columns + 1), []
        for y, _ in kept_tiles(layout, side):
            first, end = max(0, y * side - top), min(rows, (y + 1) * side - top)
            units.append((side**2 + first * (columns + 1), side**2 + end * (columns + 1), side**2))
        units.insert(0, (0, side**2 if units else tokens, side**2))
        x, y = size[0] / width, size[1] / height  # type: ignore[assignment]
        resized = (
            (size[0], min(size[1], math.ceil(height * x)))
            if x < y
            else (min(size[0], math.ceil(width * y)), size[1])
        )
        return Plan(facts.kind, size, PLACEHOLDER * tokens, units, layout, resized=resized)

    def cut(self, pictures: Iterable[Image.Image], plan: Plan) -> Iterator[UnitData]:
        [picture], tile = pictures, self._tile
        yield processing.unit_of(picture.resize((tile, tile), self._resample))
        if kept := kept_tiles(plan.layout, self.side):
            left, top = (
                (whole - part) // 2 for whole, part in zip(plan.size, plan.resized, strict=True)
            )
            canvas = Image.new("RGB", plan.size)
            canvas.paste(picture.resize(plan.resized, self._resample), (left, top))
            tiles = processing.tiles_of(canvas, tile)
            yield from (processing.unit_of(tiles[y * plan.size[0] // tile + x]) for y, x in kept)


def kept_tiles(layout: tuple[int, ...], side: int) -> list[tuple[int, int]]:
    top, left, height, width = layout
    rows, columns = (
        range(a // side, -(-(a + n) // side)) for a, n in ((top, height), (left, width))
    )
    return [(y, x) for y in rows for x in columns if height and width]


class Llava(Generator):
    renames = (*NESTED_NAMES, (r"vision_tower\.vision_model\.", "vision_tower."))
    tiling = Crop

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.vision = self._tiles = self.tiling(checkpoint)

    def read_decoder_config(self) -> DecoderConfig:
        text = self.checkpoint.config.get("text_config", {})
        if (kind := text.get("model_type", "llama")) not in ("llama", "mistral", "qwen2", "qwen3"):
            raise SetupError(f"a LLaVA with the decoder {kind!r} is not supported")
        return DecoderConfig.read(text, "model.language_model")


class LlavaNext(Llava):
    tiling = AnyResolution

    def model_state(self, weights: Weights) -> ModelState:
        from triptych.runners.layers.tiled_state import TiledState

        return TiledState(self.decoder, weights, self._tiles.side)
