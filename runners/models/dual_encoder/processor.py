"""Preprocessing for dual encoders: a picture is one unit."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from triptych.runners.interface.errors import SetupError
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

# NaFlex's scale is searched for between these bounds, to this precision, as transformers does.
SMALLEST_SCALE = 1e-6
LARGEST_SCALE = 100.0
SCALE_PRECISION = 1e-5


class PictureProcessor(processing.VisionProcessor):
    """No prompt holds these pictures. A plan's tokens are the patches that the tower reads."""

    placeholders = ("<image>",)
    options: tuple[str, ...] = ()

    def _plan(
        self, metadata: MediaMetadata, size: tuple[int, int], resized: tuple[int, int]
    ) -> MediaPlan:
        units = consecutive_units(1, self.patches((size[1], size[0], 3)))
        return MediaPlan(metadata.kind, size, "", units, resized=resized)


class SquareProcessor(PictureProcessor):
    """Stretches a picture to the tower's square, as SigLIP does, or crops it, as CLIP does."""

    def __init__(self, family: WeightLayout, defaults: dict[str, Any]) -> None:
        super().__init__(family, "dual 1", defaults)
        side: int = self.tower_config["image_size"]
        self._size = (side, side)
        self.typical_shape = (side, side, 3)
        options = self.image_options
        size = options["size"]
        crops = options.get("do_center_crop", False)
        # The shorter edge that a picture is scaled to, or 0 if it gets both of `_resized`.
        self._edge: int = size if isinstance(size, int) else size.get("shortest_edge") or 0
        self._resized = (self._edge, self._edge) if self._edge else _width_and_height(size)
        final = _width_and_height(options["crop_size"]) if crops else self._resized
        if final != self._size or min(self._resized) < side or (self._edge and not crops):
            cause = f"does not make every picture the tower's {side} by {side} pixels"
            raise SetupError(f"the size in this checkpoint's image processor {cause}")

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        resized = processing.with_shortest_edge(metadata, self._edge) if self._edge else None
        return self._plan(metadata, self._size, resized or self._resized)

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        [picture] = pictures
        yield processing.to_unit(processing.centre_crop(picture, plan, self.resample))


class NaFlexProcessor(PictureProcessor):
    """Keeps a picture's shape, at the largest size that has no more than so many patches."""

    options = ("max_pixels",)

    def __init__(self, family: WeightLayout) -> None:
        super().__init__(family, "naflex 1", processing.SIGLIP_DEFAULTS | {"max_num_patches": 256})
        self._default_patches: int = self.image_options["max_num_patches"]
        side = math.isqrt(self._default_patches) * self.patch
        self.typical_shape = (side, side, 3)

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        area = self.patch**2
        pixels = min(options.max_pixels or self._default_patches * area, options.most_pixels)
        most_patches = max(1, pixels // area)

        def grid(scale: float) -> tuple[int, int]:
            columns = max(1, math.ceil(metadata.width * scale / self.patch))
            return columns, max(1, math.ceil(metadata.height * scale / self.patch))

        fits = SMALLEST_SCALE
        too_large = LARGEST_SCALE
        while too_large - fits >= SCALE_PRECISION:
            middle = (fits + too_large) / 2
            if math.prod(grid(middle)) <= most_patches:
                fits = middle
            else:
                too_large = middle
        columns, rows = grid(fits)
        size = (columns * self.patch, rows * self.patch)
        return self._plan(metadata, size, size)

    def patches(self, shape: tuple[int, ...]) -> int:
        return self.patches_in_cells(shape, self.patch)


def _width_and_height(size: int | dict[str, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["width"], size["height"])
