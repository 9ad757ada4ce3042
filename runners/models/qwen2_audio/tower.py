"""Qwen2-Audio's encoder and projector."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.layers import tower
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.layers.whisper_encoder import WhisperEncoder
from triptych.runners.models.qwen2_audio.family import Qwen2Audio


class Qwen2AudioTower:
    """Unlike Whisper, it leaves out the silence that pads a window, and averages pairs of rows."""

    def __init__(self, family: Qwen2Audio, weights: WeightLoader) -> None:
        config = family.config["audio_config"]
        self._rows_of = family.processor.patches
        self._encoder = WhisperEncoder(
            config, family.processor.features, weights.at("model.audio_tower")
        )
        projector = weights.at("model.multi_modal_projector")
        self._project = projector.sensitive_linear(
            "linear", family.decoder.hidden, config["d_model"]
        )

    def encode(self, units: Sequence[Tensor], run: tower.EncoderPass) -> Sequence[Tensor]:
        rows = [self._rows_of(tuple(unit.shape)) for unit in units]
        parts = torch.split(self._encoder.hidden_states(units, rows, run), rows)
        pooled = torch.cat([(part[:-1:2] + part[1::2]) / 2 for part in parts])
        projected = run.linear(run.normalize(pooled, self._encoder.norm), self._project)
        return torch.split(projected, [count // 2 for count in rows])
