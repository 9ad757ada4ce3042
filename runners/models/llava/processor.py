"""Preprocessing for LLaVA-1.5 and LLaVA-NeXT: pictures to square tiles."""

import math
from collections.abc import Iterable, Iterator

from triptych.runners.interface.errors import UnsupportedVariantError
from triptych.runners.interface.media import (
    MediaMetadata,
    MediaPlan,
    Pixels,
    ProcessingOptions,
    UnitData,
    consecutive_units,
)
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.models import processing

PLACEHOLDER = "<image>"
TOWER_TYPE = "clip_vision_model"


class LlavaProcessor(processing.VisionProcessor):
    """Crops a picture to its centre square, which is one unit."""

    placeholders = (PLACEHOLDER,)
    options = ()

    def __init__(self, family: WeightLayout) -> None:
        super().__init__(family, "llava 1", processing.CLIP_DEFAULTS)
        self._config = config = family.config
        if (kind := self.tower_config["model_type"]) != TOWER_TYPE:
            raise UnsupportedVariantError(f"a LLaVA with the tower {kind!r} is not supported")
        strategy = config["vision_feature_select_strategy"]
        if strategy != "default" or not isinstance(config["vision_feature_layer"], int):
            raise UnsupportedVariantError(
                "only the patches of one vision_feature_layer are supported"
            )
        if config["model_type"] == "llava" and self.image_options.get("do_pad"):
            raise UnsupportedVariantError("a LLaVA-1.5 processor with do_pad is not supported")
        self.tile: int = self.tower_config["image_size"]
        self.side: int = self.tile // self.patch
        self.typical_shape = (self.tile, self.tile, 3)

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        edge = self.image_options["size"]["shortest_edge"]
        resized = processing.with_shortest_edge(metadata, edge)
        size = (self.tile, self.tile)
        tokens = self.side**2
        units = consecutive_units(1, tokens)
        return MediaPlan(metadata.kind, size, PLACEHOLDER * tokens, units, resized=resized)

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        [picture] = pictures
        yield processing.to_unit(processing.centre_crop(picture, plan, self.resample))

    def patches(self, shape: tuple[int, ...]) -> int:
        return self.side**2 + 1 if shape == self.typical_shape else 0


class LlavaNextProcessor(LlavaProcessor):
    """Makes one tile of a whole picture, then a grid of tiles that is read by rows of patches.

    Patches of padding are left out, and so is a tile that has no others. A layout is the top, the
    left, the height and the width of what remains, in patches.
    """

    options = ("max_pixels",)  # type: ignore[assignment]

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        side = self.side
        width = metadata.width
        height = metadata.height
        limit = 0 if options.low_detail else options.max_pixels or options.most_pixels
        canvases = [(w, h) for h, w in self._config["image_grid_pinpoints"] if w * h <= limit]
        if not canvases:  # The one tile ends in a newline.
            size = (self.tile, self.tile)
            tokens = side**2 + 1
            units = [(0, tokens, side**2)]
            return MediaPlan(metadata.kind, size, PLACEHOLDER * tokens, units, (0, 0, 0, 0))

        def fit_score(canvas: tuple[int, int]) -> tuple[int, int]:
            scale = min(canvas[0] / width, canvas[1] / height)
            return min(int(width * scale) * int(height * scale), width * height), -math.prod(canvas)

        size = max(canvases, key=fit_score)
        columns, rows = (edge // self.tile * side for edge in size)
        top = 0
        left = 0
        if width / height > columns / rows:
            top = (rows - int(round(height * (columns / width), 7))) // 2
        else:
            left = (columns - int(round(width * (rows / height), 7))) // 2
        rows -= 2 * top
        columns -= 2 * left
        layout = (top, left, rows, columns)
        tokens = side**2 + rows * (columns + 1)
        units = []
        for y, _ in kept_tiles(layout, side):
            first = max(0, y * side - top)
            end = min(rows, (y + 1) * side - top)
            units.append((side**2 + first * (columns + 1), side**2 + end * (columns + 1), side**2))
        units.insert(0, (0, side**2 if units else tokens, side**2))
        x_scale = size[0] / width
        y_scale = size[1] / height
        if x_scale < y_scale:
            resized = size[0], min(size[1], math.ceil(height * x_scale))
        else:
            resized = min(size[0], math.ceil(width * y_scale)), size[1]
        return MediaPlan(metadata.kind, size, PLACEHOLDER * tokens, units, layout, resized=resized)

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        [picture] = pictures
        tile = self.tile
        yield processing.to_unit(processing.resize(picture, (tile, tile), self.resample))
        if kept := kept_tiles(plan.layout, self.side):
            left, top = ((plan.size[axis] - plan.resized[axis]) // 2 for axis in (0, 1))
            resized = processing.resize(picture, plan.resized, self.resample)
            canvas = processing.on_black(resized, plan.size, left, top)
            tiles = processing.split_into_tiles(canvas, tile)
            yield from (processing.to_unit(tiles[y * plan.size[0] // tile + x]) for y, x in kept)


def kept_tiles(layout: tuple[int, ...], side: int) -> list[tuple[int, int]]:
    """Returns the row and column of each tile that has patches other than padding."""
    top, left, height, width = layout
    rows = range(top // side, -(-(top + height) // side))
    columns = range(left // side, -(-(left + width) // side))
    return [(y, x) for y in rows for x in columns if height and width]
