"""Preprocessing for the Qwen-VL models: pictures and video at their own resolution."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from triptych.runners.interface.media import (
    MediaMetadata,
    MediaPlan,
    Modality,
    Pixels,
    ProcessingOptions,
    UnitData,
    consecutive_units,
)
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.models import processing

IMAGE = "<|image_pad|>"
VIDEO = "<|video_pad|>"
WRAPPED = "<|vision_start|>{}<|vision_end|>".format
LOW_DETAIL_PIXELS = 512 * 512
# As Qwen's own tools take a video.
FPS = 2.0
MIN_FRAMES = 4
MAX_FRAMES = 768
MAX_FRAME_TOKENS = 768


class Qwen25VlProcessor(processing.VisionProcessor):
    """Makes one unit of a picture, or of a pair of frames.

    A layout is a unit's rows and columns of tokens and then, for a video whose units follow each
    other, their times.
    """

    placeholders = (IMAGE, VIDEO)
    options: tuple[str, ...] = ("min_pixels", "max_pixels", "num_frames", "fps")

    def __init__(self, family: WeightLayout) -> None:
        super().__init__(family, "qwen 1", processing.CLIP_DEFAULTS)
        self._video = processing.video_options(family.checkpoint) or self.image_options
        self._cell: int = self.patch * self.tower_config["spatial_merge_size"]
        self._pair: int = self.tower_config["temporal_patch_size"]
        self.markers = {Modality.IMAGE: IMAGE, Modality.VIDEO: VIDEO}
        self.typical_shape = (1, 16 * self._cell, 16 * self._cell, 3)
        self.default_pixels = int(_pixel_bounds(self.image_options)[1])

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        if metadata.kind is Modality.VIDEO:
            return self._plan_video(metadata, options)
        least, most = _pixel_bounds(self.image_options)
        limit = LOW_DETAIL_PIXELS if options.low_detail else math.inf
        most = min(options.max_pixels or most, limit)
        rows, columns = self._grid(metadata.width, metadata.height, least, most, options)
        size = (columns * self._cell, rows * self._cell)
        tokens = rows * columns
        units = consecutive_units(1, tokens)
        return MediaPlan(metadata.kind, size, IMAGE * tokens, units, (rows, columns))

    def _grid(
        self, width: int, height: int, least: float, most: float, options: ProcessingOptions
    ) -> tuple[int, int]:
        cell = self._cell
        most = min(most, options.most_pixels)
        least = min(options.min_pixels or least, most)
        rows = round(height / cell)
        columns = round(width / cell)
        if rows * columns * cell**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (max(1, math.floor(side / shrink / cell)) for side in (height, width))
        elif rows * columns * cell**2 < least:
            grow = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(side * grow / cell) for side in (height, width))
        longest = max(1, int(most / cell**2))  # A thin strip is squeezed.
        return min(rows, longest), min(columns, longest)

    def _plan_video(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        pair = self._pair
        total = metadata.frames
        count = options.num_frames or max(MIN_FRAMES, metadata.seconds * (options.fps or FPS))
        count = max(1, int(min(count, total, options.most_frames)) // pair * pair)
        frames = np.arange(0, total, total / count)[:count].astype(np.float32).astype(int).tolist()
        least, most = _pixel_bounds(self._video)
        most = options.max_pixels or min(most, MAX_FRAME_TOKENS * self._cell**2)
        rows, columns = self._grid(metadata.width, metadata.height, least, most, options)
        units = consecutive_units(-(-count // pair), rows * columns)
        step = self._time_step(pair * metadata.seconds / count)
        times = (np.arange(len(units), dtype=np.float32) * step).astype(int).tolist()
        size = (columns * self._cell, rows * self._cell)
        layout = (rows, columns, *times)
        return MediaPlan(metadata.kind, size, VIDEO * units[-1][1], units, layout, frames)

    def _time_step(self, seconds: float) -> Any:
        """How far M-RoPE's time moves for a unit of so many seconds."""
        return np.float32(seconds) * self.tower_config["tokens_per_second"]

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        resized = (processing.rgb(processing.resize(p, plan.size, self.resample)) for p in pictures)
        while group := list(itertools.islice(resized, self._pair)):
            if len(group) > 1:  # The tower itself repeats a lone picture.
                group += group[-1:] * (self._pair - len(group))
            yield processing.as_unit(np.stack(group) if len(group) > 1 else group[0][None])

    def patches(self, shape: tuple[int, ...]) -> int:
        if len(shape) != 4 or shape[0] not in (1, self._pair):
            return 0
        return self.patches_in_cells(shape[1:], self._cell)


class Qwen2VlProcessor(Qwen25VlProcessor):
    """Counts a video's time in units, whatever their length."""

    def _time_step(self, seconds: float) -> Any:
        return 1


class Qwen3VlProcessor(Qwen25VlProcessor):
    """Puts each pair of frames into the prompt on its own, after a timestamp in text."""

    def __init__(self, family: WeightLayout) -> None:
        super().__init__(family)
        self.markers = {Modality.IMAGE: IMAGE, Modality.VIDEO: WRAPPED(VIDEO)}
        self.default_frames = self._video.get("max_frames", MAX_FRAMES)

    def _plan_video(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        pair = self._pair
        total = metadata.frames
        cell = self._cell
        fps = options.fps or self._video.get("fps", FPS)
        count = min(max(MIN_FRAMES, int(metadata.seconds * fps)), self.default_frames)
        count = options.num_frames or count
        count = min(count, total, options.most_frames)
        frames = np.linspace(0, total - 1, count).round().astype(int).tolist()
        padded = frames + frames[-1:] * (-len(frames) % pair)
        # The processor's bounds are on all the frames together, and a request's on each.
        least, most = (pixels / len(padded) for pixels in _pixel_bounds(self._video))
        grow = max(1, cell / min(metadata.width, metadata.height))
        width = int(metadata.width * grow)
        height = int(metadata.height * grow)
        rows, columns = self._grid(width, height, least, options.max_pixels or most, options)
        rate = total / metadata.seconds
        text = ""
        for first, last in zip(padded[::pair], padded[pair - 1 :: pair], strict=True):
            seconds = (first / rate + last / rate) / 2
            text += f"<{seconds:.1f} seconds>{WRAPPED(VIDEO * rows * columns)}"
        units = consecutive_units(len(padded) // pair, rows * columns)
        size = (columns * cell, rows * cell)
        return MediaPlan(metadata.kind, size, text, units, (rows, columns), frames)


def _pixel_bounds(options: dict[str, Any]) -> tuple[float, float]:
    size = options.get("size", {})
    min_pixels = options.get("min_pixels") or size.get("shortest_edge") or 56 * 56
    max_pixels = options.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
    return min_pixels, max_pixels
