"""Preprocessing for Gemma 3 and Gemma 4."""

import math
from collections.abc import Iterable, Iterator

from PIL.Image import Resampling

from triptych.runners.interface import media
from triptych.runners.interface.errors import SetupError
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

IMAGE, VIDEO, AUDIO = "<|image|>", "<|video|>", "<|audio|>"
LOW_DETAIL_TOKENS, MOST_TOKENS = 70, 1120  # The least and the greatest budget that Gemma 4 knows.
WINDOW_SECONDS = 30
GEMMA4_DEFAULTS = {"do_normalize": False, "max_soft_tokens": 280, "resample": Resampling.BICUBIC}


class Gemma3Processor(media.MediaProcessor):
    """Stretches a picture to one square unit."""

    placeholders, options = ("<image_soft_token>",), ()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = full_config(checkpoint)
        defaults = processing.HALF_NORMALIZATION | {"resample": Resampling.BILINEAR}
        self.image_options = processing.image_options(checkpoint, defaults)
        if self.image_options.get("do_pan_and_scan"):
            raise SetupError("a Gemma 3 processor with do_pan_and_scan is not supported")
        self._side: int = self.config["vision_config"]["image_size"]
        self.markers = {media.Modality.IMAGE: "<start_of_image>"}
        self.version = f"gemma3 1 {processing.normalization_key(self.image_options)}"
        self.typical_shape = (self._side, self._side, 3)

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        tokens = self.config["mm_tokens_per_image"]
        text = f"\n\n<start_of_image>{self.placeholders[0] * tokens}<end_of_image>\n\n"
        size, units = (self._side, self._side), media.consecutive_units(1, tokens)
        return MediaPlan(metadata.kind, size, text, units, bidirectional=True)

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        return processing.resized_units(pictures, plan, self.image_options)

    def patches(self, shape: tuple[int, ...]) -> int:
        patch: int = self.config["vision_config"]["patch_size"]
        return (self._side // patch) ** 2 * (shape == self.typical_shape)


class Gemma4Processor(media.MediaProcessor):
    """Makes a unit of a picture or a frame, scaled to fill a budget of tokens, or of a window of
    sound."""

    placeholders, options = (IMAGE, VIDEO, AUDIO), ("max_pixels", "num_frames", "fps")

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = config = full_config(checkpoint)
        self.image_options = processing.image_options(checkpoint, GEMMA4_DEFAULTS)
        self.audio_options = processing.audio_options(checkpoint)
        self._video = {"max_soft_tokens": 70, "num_frames": 32} | processing.video_options(
            checkpoint
        )
        self._patch: int = config["vision_config"]["patch_size"]
        self._cell: int = self._patch * config["vision_config"]["pooling_kernel_size"]
        self.bidirectional: bool = config["text_config"]["use_bidirectional_attention"] == "vision"
        self.markers = {media.Modality.IMAGE: IMAGE, media.Modality.VIDEO: VIDEO}
        if config["audio_config"]:
            self.markers = {**self.markers, media.Modality.AUDIO: AUDIO}
        self.sampling_rate = self.audio_options.get("sampling_rate", 16_000)
        self.version = f"gemma4 1 {processing.normalization_key(self.image_options)}"
        self.typical_shape = (16 * self._cell, 16 * self._cell, 3)

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        if metadata.kind is media.Modality.AUDIO:
            window = WINDOW_SECONDS * self.sampling_rate
            return media.sound_plan(
                metadata, window, self._sound_rows, lambda rows: f"<|audio>{AUDIO * rows}<audio|>"
            )
        is_video = metadata.kind is media.Modality.VIDEO
        budget = (self._video if is_video else self.image_options)["max_soft_tokens"]
        budget = max(1, options.max_pixels // self._cell**2) if options.max_pixels else budget
        most = LOW_DETAIL_TOKENS if options.low_detail else MOST_TOKENS
        columns, rows = self._grid(
            metadata, max(1, min(budget, most, options.most_pixels // self._cell**2))
        )
        text, frames = f"<|image>{(VIDEO if is_video else IMAGE) * rows * columns}<image|>", []
        if is_video:
            frames = self._frames(metadata, options)
            seconds = (int(frame * metadata.seconds / metadata.frames) for frame in frames)
            text = " ".join(f"{second // 60:02}:{second % 60:02} {text}" for second in seconds)
        size, units = (
            (columns * self._cell, rows * self._cell),
            media.consecutive_units(len(frames) or 1, rows * columns),
        )
        return MediaPlan(
            metadata.kind, size, text, units, (), frames, bidirectional=self.bidirectional
        )

    def _grid(self, metadata: MediaMetadata, budget: int) -> tuple[int, int]:
        width, height, cell = metadata.width, metadata.height, self._cell
        scale = math.sqrt(budget * cell**2 / (width * height))
        columns, rows = int(scale * width / cell), int(scale * height / cell)
        if not rows:
            return max(1, min(width // height, budget)), 1
        return (columns, rows) if columns else (1, max(1, min(height // width, budget)))

    def _frames(self, metadata: MediaMetadata, options: ProcessingOptions) -> list[int]:
        count = options.num_frames or metadata.seconds * options.fps or self._video["num_frames"]
        count = max(1, int(min(count, metadata.frames, options.most_frames)))
        return [index * metadata.frames // count for index in range(count)]

    def _sound_rows(self, samples: int) -> int:
        """A spectrogram has frames of 20 ms, 10 ms apart, and a row stands for four of them."""
        return math.ceil((samples - 1) // (self.sampling_rate // 100) / 4)

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        return processing.resized_units(pictures, plan, self.image_options)

    def patches(self, shape: tuple[int, ...]) -> int:
        if shape[1:] == (2,) and media.Modality.AUDIO in self.markers:
            return self._sound_rows(shape[0]) * (
                0 < shape[0] <= WINDOW_SECONDS * self.sampling_rate
            )
        if shape[2:] != (3,) or shape[0] % self._cell or shape[1] % self._cell:
            return 0
        return shape[0] * shape[1] // self._patch**2
