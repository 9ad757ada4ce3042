"""Preprocessing for Llama 3.2 Vision: a picture to one canvas of tiles."""

import math
from collections.abc import Iterable, Iterator, Sequence

from triptych.runners.interface.media import (
    MediaMetadata,
    MediaPlan,
    Pixels,
    ProcessingOptions,
    UnitData,
)
from triptych.runners.interface.request import NO_END
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.models import processing

PLACEHOLDER = "<|image|>"


class MllamaProcessor(processing.VisionProcessor):
    """Makes one unit of a picture: a canvas of up to `tiles` tiles, which attend to each other.

    A layout is the position of its token, the rows of its embedding, and its height in tiles.
    """

    placeholders = (PLACEHOLDER,)
    options = ("max_pixels",)

    def __init__(self, family: WeightLayout) -> None:
        super().__init__(family, "mllama 2", processing.SIGLIP_DEFAULTS)
        self.tile: int = self.tower_config["image_size"]
        self.tiles: int = self.tower_config["max_num_tiles"]
        self.tile_rows: int = (self.tile // self.patch) ** 2 + 1
        counts = range(1, self.tiles + 1)
        # The aspect ratios, as rows and columns of tiles. A ratio's id is its index plus 1.
        self.ratios = [(y, x) for y in counts for x in counts if y * x <= self.tiles]
        self.typical_shape = (self.tile, self.tile, 3)

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        tile = self.tile
        width = metadata.width
        height = metadata.height
        most = max(tile**2, 0 if options.low_detail else options.max_pixels or options.most_pixels)

        def misfit(size: tuple[int, int]) -> tuple[bool, float, int]:
            """Ranks a canvas: the least enlargement is best, or else the least reduction."""
            scale = min(size[0] / width, size[1] / height)
            return scale < 1, scale if scale >= 1 else -scale, math.prod(size)

        sizes = ((x * tile, y * tile) for y, x in self.ratios)
        size = min((size for size in sizes if math.prod(size) <= most), key=misfit)
        wide = min(max(width, tile), size[0])
        high = min(max(height, tile), size[1])
        if wide / width < high / height:
            high = min(math.floor(height * (wide / width)) or 1, high)
        else:
            wide = min(math.floor(width * (high / height)) or 1, wide)
        rows = math.prod(size) // tile**2 * self.tile_rows
        units = [(0, 1, rows)]
        layout = (rows, size[1] // tile)
        return MediaPlan(metadata.kind, size, PLACEHOLDER, units, layout, resized=(wide, high))

    def place(
        self, plan: MediaPlan, positions: Sequence[int]
    ) -> tuple[Sequence[tuple[int, int, int]], tuple[int, ...]]:
        """Spans the sequence from the picture's token on. Earlier tokens do not depend on it."""
        return [(positions[0], NO_END, plan.units[0][2])], (positions[0], *plan.layout)

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        [picture] = pictures
        resized = processing.resize(picture, plan.resized, self.resample)
        yield processing.to_unit(processing.on_black(resized, plan.size))

    def patches(self, shape: tuple[int, ...]) -> int:
        known = shape in [(y * self.tile, x * self.tile, 3) for y, x in self.ratios]
        return self.tiles * self.tile_rows if known else 0
