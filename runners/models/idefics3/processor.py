"""Preprocessing for Idefics3 and SmolVLM: pictures and video frames to square tiles."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from functools import partial

import numpy as np
from PIL.Image import Resampling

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

PROCESSOR_DEFAULTS = processing.SIGLIP_DEFAULTS | {
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "do_image_splitting": True,
    "resample": Resampling.LANCZOS,
}
LONGEST_EDGE_LIMIT = 4096
MAX_TILES_PER_SIDE = 6  # The vocabulary names no further rows or columns.
FAKE_IMAGE_TOKEN = "<fake_token_around_image>"
PLACEHOLDER = "<image>"


class Idefics3Processor(processing.VisionProcessor):
    """Cuts a picture into a grid of tiles and then one tile of the whole. A frame is one tile.

    Sizes and resampling repeat transformers' PIL back end step for step, so that pixels are equal.
    """

    placeholders = (PLACEHOLDER,)

    def __init__(self, family: WeightLayout) -> None:
        super().__init__(family, "idefics3 1", PROCESSOR_DEFAULTS)
        options = self.image_options
        self.tile: int = options["max_image_size"]["longest_edge"]
        self._tokens = (self.tile // self.patch // family.config["scale_factor"]) ** 2
        self._tile_text = PLACEHOLDER * self._tokens
        self._global_text = f"{FAKE_IMAGE_TOKEN}<global-img>{self._tile_text}{FAKE_IMAGE_TOKEN}"
        self.version = f"idefics3 1 {self.tile} {self.normalization}"
        self.typical_shape = (self.tile, self.tile, 3)
        tiles_per_side = -(-options["size"]["longest_edge"] // self.tile)
        self.default_pixels = (tiles_per_side * self.tile) ** 2
        self.options: tuple[str, ...] = ("max_pixels", "longest_edge")
        self._sampling = (options | processing.video_options(family.checkpoint)).get(
            "video_sampling"
        )
        if self._sampling:
            self.markers = dict.fromkeys((Modality.IMAGE, Modality.VIDEO), PLACEHOLDER)
            self.options += ("num_frames", "fps")

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        longest = options.longest_edge or self.image_options["size"]["longest_edge"]
        resized = _fit_longest_edge(metadata, longest)
        tile = self.tile
        unit = self._tile_text
        if metadata.kind is Modality.VIDEO:
            return self._plan_video(metadata, options, resized)
        rows = columns = 0
        if self.image_options["do_image_splitting"] and not options.low_detail:
            rows, columns = self._grid(*resized)
        limit = options.max_pixels or options.most_pixels
        while rows * columns * tile**2 > limit or max(rows, columns) > MAX_TILES_PER_SIDE:
            resized = _fit_longest_edge(metadata, (max(rows, columns) - 1) * tile)
            rows, columns = self._grid(*resized)
        lines = [
            "".join(f"{FAKE_IMAGE_TOKEN}<row_{y + 1}_col_{x + 1}>{unit}" for x in range(columns))
            for y in range(rows)
        ]
        text = ("\n".join(lines) + "\n\n" if rows else "") + self._global_text
        size = (columns * tile, rows * tile) if rows else (tile, tile)
        units = consecutive_units(rows * columns + 1, self._tokens)
        return MediaPlan(metadata.kind, size, text, units, resized=resized)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        tile = self.tile
        aspect = width / height
        if width >= height:
            columns = -(-width // tile)
            rows = max(1, -(-int(columns * tile / aspect) // tile))
        else:
            rows = -(-height // tile)
            columns = max(1, -(-int(rows * tile * aspect) // tile))
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def _plan_video(
        self, metadata: MediaMetadata, options: ProcessingOptions, resized: tuple[int, int]
    ) -> MediaPlan:
        assert self._sampling
        limit = min(options.num_frames or self._sampling["max_frames"], options.most_frames)
        fps = options.fps or self._sampling["fps"]
        rate = metadata.frames / metadata.seconds
        count = limit if options.num_frames else max(1, min(limit, round(fps * metadata.seconds)))
        first = 0
        last = metadata.frames - 1
        if metadata.seconds - 2 > limit * fps:  # A long video loses its first and last second.
            first = int(rate)
            last = min(last, int(metadata.frames - rate))
        frames = np.unique(np.linspace(first, last, count, dtype=int)).tolist()
        length = timedelta(seconds=int(metadata.seconds))
        text = (
            f"You are provided the following series of {number_in_words(len(frames))} frames "
            f"from a {length} [H:MM:SS] video.\n"
        )
        for minutes, seconds in (divmod(int(frame / rate), 60) for frame in frames):
            text += f"\nFrame from {minutes:02d}:{seconds:02d}:{self._global_text}"
        units = consecutive_units(len(frames), self._tokens)
        size = (self.tile, self.tile)
        return MediaPlan(metadata.kind, size, f"{text}\n\n", units, frames=frames, resized=resized)

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        tile = self.tile
        resize = partial(processing.resize, resample=self.resample)
        for picture in pictures:
            picture = resize(picture, plan.resized)
            if plan.size != (tile, tile):
                picture = resize(picture, plan.size)
                yield from map(processing.to_unit, processing.split_into_tiles(picture, tile))
            yield processing.to_unit(resize(picture, (tile, tile)))


def _fit_longest_edge(metadata: MediaMetadata, longest_edge: int) -> tuple[int, int]:
    """Returns the size after the first resampling, which sets the longer edge."""
    width = metadata.width
    height = metadata.height
    for longest, even in ((longest_edge, True), (LONGEST_EDGE_LIMIT, False)):
        if even or max(width, height) > longest:
            aspect = width / height
            short = int(longest / aspect if width >= height else longest * aspect)
            short = max(1, short + short % 2 * even)
            width, height = (longest, short) if width >= height else (short, longest)
    return width, height


def number_in_words(number: int) -> str:
    """Spells out a number, as SmolVLM was trained to read a count of frames."""
    small = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
        fifteen sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
    tens = "twenty thirty forty fifty sixty seventy eighty ninety".split()  # noqa: SIM905
    for size, name in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            rest = number % size
            tail = f"{', ' if rest >= 100 else ' and '}{number_in_words(rest)}" if rest else ""
            return f"{number_in_words(number // size)} {name}{tail}"
    if number < 20:
        return small[number]
    return tens[number // 10 - 2] + (f"-{small[number % 10]}" if number % 10 else "")
