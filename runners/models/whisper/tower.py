"""Whisper's encoder, which needs no projector."""

from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.whisper_encoder import WhisperEncoder
from triptych.runners.models.whisper.family import Whisper


def load_encoder(family: Whisper, weights: WeightLoader) -> WhisperEncoder:
    return WhisperEncoder(family.config, family.audio.features, weights.at("model.encoder"))
