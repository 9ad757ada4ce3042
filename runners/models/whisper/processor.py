"""The windows of sound that Whisper's encoder takes as units."""

from triptych.runners.interface.media import EncoderSpec
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.model_config import full_config
from triptych.runners.models.processing import whisper_features


class WhisperProcessor(EncoderSpec):
    """Describes Whisper's units: each is up to a window of mono samples, as little-endian int16."""

    version = "whisper 1"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = full_config(checkpoint)
        self.features = whisper_features(checkpoint)
        self.rate: int = self.features["sampling_rate"]
        self.samples: int = self.rate * self.features["chunk_length"]
        self.rows: int = self.config["max_source_positions"]
        self.typical_shape = (self.samples, 2)

    def patches(self, shape: tuple[int, ...]) -> int:
        return self.rows * (shape[1:] == (2,) and 0 < shape[0] <= self.samples)
