"""The windows of sound that Whisper's encoder takes as units."""

from triptych.runners.interface.media import EncoderSpec
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.models.processing import whisper_features


class WhisperProcessor(EncoderSpec):
    """Describes Whisper's units: each is up to a window of mono samples, as little-endian int16."""

    version = "whisper 1"

    def __init__(self, family: WeightLayout) -> None:
        self.features = whisper_features(family.checkpoint)
        self.rate: int = self.features["sampling_rate"]
        self.samples: int = self.rate * self.features["chunk_length"]
        self.rows: int = family.config["max_source_positions"]
        self.typical_shape = (self.samples, 2)

    def patches(self, shape: tuple[int, ...]) -> int:
        return self.rows if shape[1:] == (2,) and 0 < shape[0] <= self.samples else 0
