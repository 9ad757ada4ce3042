"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: pictures at their own resolution, under M-RoPE."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image, Resampling

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.media import Facts, Kind, Options, Plan, Tower, UnitData, Vision, in_a_row
from triptych.runners.models import processing
from triptych.runners.models.family import Generator

if TYPE_CHECKING:
    from triptych.runners.layers.decoder import Sublayer
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.weights import Weights

IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
WRAPPED = "<|vision_start|>{}<|vision_end|>".format
LOW_DETAIL_PIXELS = 512 * 512
FPS, FEWEST_FRAMES, MOST_FRAME_TOKENS = 2.0, 4, 768  # As Qwen's own tools take a video.
SAVED_NAMES = (
    (r"^visual\.", "model.visual."),
    (r"^model\.(?=layers|norm|embed_tokens)", "model.language_model."),
)


class Grid25(Vision):
    """A picture, or a pair of frames, is one unit. A layout is its rows and columns of tokens, and
    then, for a video whose units follow each other, their times."""

    placeholders = (IMAGE, VIDEO)
    prefixes = ("model.visual.",)
    options = ("min_pixels", "max_pixels", "num_frames", "fps")

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._options = processing.image_options(checkpoint, processing.CLIP)
        self._video = processing.video_options(checkpoint) or self._options
        self.tower: dict[str, Any] = checkpoint.config["vision_config"]
        self._patch: int = self.tower["patch_size"]
        self._cell: int = self._patch * self.tower["spatial_merge_size"]
        self._pair: int = self.tower["temporal_patch_size"]
        self.markers = {Kind.IMAGE: IMAGE, Kind.VIDEO: VIDEO}
        self.version = f"qwen 1 {processing.normalisation(self._options)}"
        self.usual_shape = (1, 16 * self._cell, 16 * self._cell, 3)

    def plan(self, facts: Facts, options: Options) -> Plan:
        if facts.kind is Kind.VIDEO:
            return self._plan_video(facts, options)
        least, most = _bounds(self._options)
        most = min(
            options.max_pixels or most, LOW_DETAIL_PIXELS if options.low_detail else math.inf
        )
        rows, columns = self._grid(facts.width, facts.height, least, most, options)
        size, tokens = (columns * self._cell, rows * self._cell), rows * columns
        return Plan(facts.kind, size, IMAGE * tokens, in_a_row(1, tokens), (rows, columns))

    def _grid(
        self, width: int, height: int, least: float, most: float, options: Options
    ) -> tuple[int, int]:
        cell, most = self._cell, min(most, options.most_pixels)
        least = min(options.min_pixels or least, most)
        rows, columns = round(height / cell), round(width / cell)
        if rows * columns * cell**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (max(1, math.floor(side / shrink / cell)) for side in (height, width))
        elif rows * columns * cell**2 < least:
            grow = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(side * grow / cell) for side in (height, width))
        longest = max(1, int(most / cell**2))  # A thin strip is squeezed.
        return min(rows, longest), min(columns, longest)

    def _plan_video(self, facts: Facts, options: Options) -> Plan:
        pair, total = self._pair, facts.frames
        count = options.num_frames or max(FEWEST_FRAMES, facts.seconds * (options.fps or FPS))
        count = max(1, int(min(count, total, options.most_frames)) // pair * pair)
        frames = np.arange(0, total, total / count)[:count].astype(np.float32).astype(int).tolist()
        least, most = _bounds(self._video)
        most = options.max_pixels or min(most, MOST_FRAME_TOKENS * self._cell**2)
        rows, columns = self._grid(facts.width, facts.height, least, most, options)
        units = in_a_row(-(-count // pair), rows * columns)
        step = np.float32(pair * facts.seconds / count) * self.tower["tokens_per_second"]
        times = (np.arange(len(units), dtype=np.float32) * step).astype(int).tolist()
        size = (columns * self._cell, rows * self._cell)
        return Plan(facts.kind, size, VIDEO * units[-1][1], units, (rows, columns, *times), frames)

    def cut(self, pictures: Iterable[Image], plan: Plan) -> Iterator[UnitData]:
        resample = Resampling(self._options.get("resample", Resampling.BICUBIC))
        resized = (picture.resize(plan.size, resample).tobytes() for picture in pictures)
        while group := list(itertools.islice(resized, self._pair)):
            if len(group) > 1:  # The tower itself repeats a lone picture.
                group += group[-1:] * (self._pair - len(group))
            yield UnitData(b"".join(group), (len(group), *plan.size[::-1], 3))

    def patches(self, shape: tuple[int, ...]) -> int:
        if len(shape) != 4 or shape[0] not in (1, self._pair) or shape[3] != 3:
            return 0
        whole = shape[1] % self._cell == shape[2] % self._cell == 0
        return shape[1] * shape[2] // self._patch**2 * whole

    def load_tower(self, weights: Weights) -> Tower:
        from triptych.runners.towers.qwen import WindowedTower

        return WindowedTower(self.tower, self._options, weights.at("model.visual"))


class Grid3(Grid25):
    """Each pair of frames stands alone, after its time in words."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.markers = {Kind.IMAGE: IMAGE, Kind.VIDEO: WRAPPED(VIDEO)}

    def _plan_video(self, facts: Facts, options: Options) -> Plan:
        pair, total, cell = self._pair, facts.frames, self._cell
        fps = options.fps or self._video.get("fps", FPS)
        count = options.num_frames or max(FEWEST_FRAMES, int(facts.seconds * fps))
        frames = (
            np.linspace(0, total - 1, min(count, total, options.most_frames))
            .round()
            .astype(int)
            .tolist()
        )
        padded = frames + frames[-1:] * (-len(frames) % pair)
        # The processor's bounds are on all the frames together, and a request's on each.
        least, most = (pixels / len(padded) for pixels in _bounds(self._video))
        grow = max(1, cell / min(facts.width, facts.height))
        width, height = int(facts.width * grow), int(facts.height * grow)
        rows, columns = self._grid(width, height, least, options.max_pixels or most, options)
        rate, text = total / facts.seconds, ""
        for first, last in zip(padded[::pair], padded[pair - 1 :: pair], strict=True):
            text += (
                f"<{(first / rate + last / rate) / 2:.1f} seconds>{WRAPPED(VIDEO * rows * columns)}"
            )
        units = in_a_row(len(padded) // pair, rows * columns)
        return Plan(facts.kind, (columns * cell, rows * cell), text, units, (rows, columns), frames)

    def load_tower(self, weights: Weights) -> Tower:
        from triptych.runners.towers.qwen import DeepStackTower

        return DeepStackTower(self.tower, self._options, weights.at("model.visual"))


def _bounds(options: dict[str, Any]) -> tuple[float, float]:
    size = options.get("size", {})
    return (
        options.get("min_pixels") or size.get("shortest_edge") or 56 * 56,
        options.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280,
    )


class Qwen25Vl(Generator):
    renames, grid, interleaved = SAVED_NAMES, Grid25, False

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.vision = vision = self.grid(checkpoint)
        self._levels = len(vision.tower.get("deepstack_visual_indexes", ()))

    def read_decoder_config(self) -> DecoderConfig:
        config = self.checkpoint.config  # The first checkpoints have no text_config.
        text = {"norm_topk_prob": True} | config.get("text_config", config)
        return DecoderConfig.read(text, "model.language_model")

    def load_layer(self, index: int, weights: Weights) -> list[Sublayer]:
        from triptych.runners.layers.mrope import Level

        return super().load_layer(index, weights) + [Level(index)] * (index < self._levels)

    def model_state(self, weights: Weights) -> ModelState:
        from triptych.runners.layers.mrope import MropeState

        return MropeState(self.decoder, weights, self._levels, self.interleaved)


class Qwen3Vl(Qwen25Vl):
    grid, interleaved = Grid3, True


class Qwen35(Qwen3Vl):
    """Three of every four layers are recurrent, as their tensors show."""

    def read_decoder_config(self) -> DecoderConfig:
        return replace(super().read_decoder_config(), norm_offset=1.0, gated_attention=True)
