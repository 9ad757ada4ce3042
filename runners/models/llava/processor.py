"""Preprocessing for LLaVA-1.5 and LLaVA-NeXT: pictures to square tiles."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from PIL import Image

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import (
    MediaMetadata,
    MediaPlan,
    MediaProcessor,
    Modality,
    ProcessingOptions,
    UnitData,
    consecutive_units,
)
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models import processing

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


class LlavaProcessor(MediaProcessor):
    """A picture is its centre square."""

    placeholders, options = (PLACEHOLDER,), ()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = config = checkpoint.config
        self.image_options = processing.image_options(checkpoint, processing.CLIP_NORMALIZATION)
        self.tower_config: dict[str, Any] = TOWER_DEFAULTS | config.get("vision_config", {})
        if (kind := self.tower_config["model_type"]) != TOWER_DEFAULTS["model_type"]:
            raise SetupError(f"a LLaVA with the tower {kind!r} is not supported")
        strategy = config.get("vision_feature_select_strategy", "default")
        if strategy != "default" or not isinstance(config.get("vision_feature_layer", -2), int):
            raise SetupError("only the patches of one vision_feature_layer are supported")
        if config["model_type"] == "llava" and self.image_options.get("do_pad"):
            raise SetupError("a LLaVA-1.5 processor with do_pad is not supported")
        self.tile: int = self.tower_config["image_size"]
        self.side: int = self.tile // self.tower_config["patch_size"]
        self._resample = Image.Resampling(
            self.image_options.get("resample", Image.Resampling.BICUBIC)
        )
        self.markers, self.typical_shape = {Modality.IMAGE: PLACEHOLDER}, (self.tile, self.tile, 3)
        self.version = f"llava 1 {processing.normalization_key(self.image_options)}"

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        short, edge = (
            min(metadata.width, metadata.height),
            self.image_options["size"]["shortest_edge"],
        )
        resized = int(edge * metadata.width / short), int(edge * metadata.height / short)
        size, tokens = (self.tile, self.tile), self.side**2
        return MediaPlan(
            metadata.kind, size, PLACEHOLDER * tokens, consecutive_units(1, tokens), resized=resized
        )

    def split_into_units(
        self, pictures: Iterable[Image.Image], plan: MediaPlan
    ) -> Iterator[UnitData]:
        [picture], tile = pictures, self.tile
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
        return self.side**2 + 1 if shape == self.typical_shape else 0


class LlavaNextProcessor(LlavaProcessor):
    """All of a picture as one tile, and then a grid of tiles that is read row by row of patches.

    Patches of padding are left out, and so is a tile that has no others. A layout is the top, the
    left, the height and the width of what remains, in patches.
    """

    options = ("max_pixels",)  # type: ignore[assignment]

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        side, width, height = self.side, metadata.width, metadata.height
        most = 0 if options.low_detail else options.max_pixels or options.most_pixels
        canvases = [(w, h) for h, w in self.config["image_grid_pinpoints"] if w * h <= most]
        if not canvases:  # The one tile ends in a newline.
            size, tokens = (self.tile, self.tile), side**2 + 1
            return MediaPlan(
                metadata.kind, size, PLACEHOLDER * tokens, [(0, tokens, side**2)], (0,) * 4
            )

        def merit(canvas: tuple[int, int]) -> tuple[int, int]:
            scale = min(canvas[0] / width, canvas[1] / height)
            return min(int(width * scale) * int(height * scale), width * height), -math.prod(canvas)

        size = max(canvases, key=merit)
        (columns, rows), top, left = (edge // self.tile * side for edge in size), 0, 0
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
        return MediaPlan(metadata.kind, size, PLACEHOLDER * tokens, units, layout, resized=resized)

    def split_into_units(
        self, pictures: Iterable[Image.Image], plan: MediaPlan
    ) -> Iterator[UnitData]:
        [picture], tile = pictures, self.tile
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
