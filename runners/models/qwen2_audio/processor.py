"""Plans sound for Qwen2-Audio."""

import math
from collections.abc import Iterable, Iterator

from triptych.runners.interface.media import (
    MediaMetadata,
    MediaPlan,
    MediaProcessor,
    Modality,
    Pixels,
    ProcessingOptions,
    UnitData,
    sound_plan,
)
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.models import processing

PLACEHOLDER = "<|AUDIO|>"
WRAPPED = "<|audio_bos|>{}<|audio_eos|>".format


class Qwen2AudioProcessor(MediaProcessor):
    """Makes a unit of each window of sound. A token stands for two of the encoder's rows."""

    version = "qwen2_audio 1"
    placeholders = (PLACEHOLDER,)
    options = ()

    def __init__(self, family: WeightLayout) -> None:
        self.features = processing.whisper_features(family.checkpoint)
        self.sampling_rate = self.features["sampling_rate"]
        self._window = self.sampling_rate * self.features["chunk_length"]
        self.markers = {Modality.AUDIO: WRAPPED(PLACEHOLDER)}
        self.typical_shape = (self._window, 2)

    def plan(self, metadata: MediaMetadata, options: ProcessingOptions) -> MediaPlan:
        return sound_plan(
            metadata,
            self._window,
            lambda samples: self.patches((samples, 2)) // 2,
            lambda rows: WRAPPED(PLACEHOLDER * rows),
        )

    def split_into_units(self, pictures: Iterable[Pixels], plan: MediaPlan) -> Iterator[UnitData]:
        raise TypeError("this model takes no pictures")

    def patches(self, shape: tuple[int, ...]) -> int:
        if shape[1:] != (2,) or shape[0] > self._window:
            return 0
        return math.ceil(shape[0] / self.features["hop_length"] / 2)
