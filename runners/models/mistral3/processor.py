"""Preprocessing for Mistral 3: a picture to one unit of about its own size."""

import math
from collections.abc import Iterable, Iterator

from PIL.Image import Resampling

from triptych.runners.interface import media
from triptych.runners.interface.errors import UnsupportedVariantError
from triptych.runners.interface.media import (
    MediaMetadata,
    MediaPlan,
    Pixels,
    ProcessingOptions,
    UnitData,
)
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.model_config import full_config
from triptych.runners.models import processing

PLACEHOLDER, BREAK, END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
LOW_DETAIL_EDGE = 512
DEFAULTS = processing.CLIP_NORMALIZATION | {
    "size": {"longest_edge": 1024},
    "resample": Resampling.BICUBIC,
}


class PixtralProcessor(media.MediaProcessor):
    """Shrinks a picture to fit its longest edge, and stretches it to whole tokens."""

    placeholders, options = (PLACEHOLDER,), ("max_pixels", "longest_edge")

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = config = full_config(checkpoint)
        if (
            config["vision_config"]["model_type"] != "pixtral"
            or config["vision_feature_layer"] != -1
        ):
            raise UnsupportedVariantError("only the last layer of a Pixtral tower is supported")
        self.image_options = processing.image_options(checkpoint, DEFAULTS)
        self._patch: int = config["vision_config"]["patch_size"]
        self._cell: int = self._patch * config["spatial_merge_size"]
        self.markers = {media.Modality.IMAGE: PLACEHOLDER}
        self.version = f"pixtral 1 {processing.normalization_key(self.image_options)}"
        self.typical_shape = (16 * self._cell, 16 * self._cell, 3)
        self.default_pixels = self.image_options["size"]["longest_edge"] ** 2

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        sides, edge = (metadata.width, metadata.height), self.image_options["size"]["longest_edge"]
        edge = min(
            edge, options.longest_edge or edge, LOW_DETAIL_EDGE if options.low_detail else edge
        )
        by_area = math.sqrt(math.prod(sides) / (options.max_pixels or options.most_pixels))
        shrink = max(1, max(sides) / edge, by_area)
        columns, rows = (math.ceil(max(1, int(side / shrink)) / self._cell) for side in sides)
        text, size = (
            BREAK.join([PLACEHOLDER * columns] * rows) + END,
            (columns * self._cell, rows * self._cell),
        )
        return MediaPlan(metadata.kind, size, text, media.consecutive_units(1, rows * columns))

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        return processing.resized_units(pictures, plan, self.image_options)

    def patches(self, shape: tuple[int, ...]) -> int:
        if shape[2:] != (3,) or shape[0] % self._cell or shape[1] % self._cell:
            return 0
        return shape[0] * shape[1] // self._patch**2
