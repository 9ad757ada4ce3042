"""Preprocessing for Mistral 3: a picture to one unit of about its own size."""

import math

from triptych.runners.interface.errors import UnsupportedVariantError
from triptych.runners.interface.media import (
    MediaMetadata,
    MediaPlan,
    ProcessingOptions,
    consecutive_units,
)
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.models import processing

PLACEHOLDER = "[IMG]"
BREAK = "[IMG_BREAK]"
END = "[IMG_END]"
LOW_DETAIL_EDGE = 512
DEFAULTS = processing.CLIP_DEFAULTS | {"size": {"longest_edge": 1024}}


class PixtralProcessor(processing.VisionProcessor):
    """Shrinks a picture to fit its longest edge, and stretches it to whole tokens."""

    placeholders = (PLACEHOLDER,)
    options = ("max_pixels", "longest_edge")

    def __init__(self, family: WeightLayout) -> None:
        config = family.config
        if (
            config["vision_config"]["model_type"] != "pixtral"
            or config["vision_feature_layer"] != -1
        ):
            raise UnsupportedVariantError("only the last layer of a Pixtral tower is supported")
        super().__init__(family, "pixtral 1", DEFAULTS)
        self._cell: int = self.patch * config["spatial_merge_size"]
        self.typical_shape = (16 * self._cell, 16 * self._cell, 3)
        self.default_pixels = self.image_options["size"]["longest_edge"] ** 2

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        sides = (metadata.width, metadata.height)
        edge = self.image_options["size"]["longest_edge"]
        edge = min(
            edge, options.longest_edge or edge, LOW_DETAIL_EDGE if options.low_detail else edge
        )
        by_area = math.sqrt(math.prod(sides) / (options.max_pixels or options.most_pixels))
        shrink = max(1, max(sides) / edge, by_area)
        columns, rows = (math.ceil(max(1, int(side / shrink)) / self._cell) for side in sides)
        text = BREAK.join([PLACEHOLDER * columns] * rows) + END
        size = (columns * self._cell, rows * self._cell)
        return MediaPlan(metadata.kind, size, text, consecutive_units(1, rows * columns))

    def patches(self, shape: tuple[int, ...]) -> int:
        return self.patches_in_cells(shape, self._cell)
