"""Gemma 4's encoder: a tower and a projector for pictures, and perhaps the same for sound."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from triptych.runners.backends.interface import Norm, PackedLinear
from triptych.runners.layers import tower
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.gemma.family import Gemma4
from triptych.runners.models.gemma.gemma4_vision import Gemma4VisionTower


class Gemma4Towers:
    def __init__(self, family: Gemma4, weights: WeightLoader) -> None:
        def projector(name: str, width: int, epsilon: float) -> PackedLinear:
            norm = Norm.without_gain(width, epsilon, weights.kernels.device)
            modules = {f"model.{name}.embedding_projection": (family.decoder.hidden, width)}
            return weights.kernels.pack(replace(weights.projection(modules, norm), least_bits=32))

        vision = family.config["vision_config"]
        self._vision = Gemma4VisionTower(
            vision, family.processor.image_options, weights.at("model.vision_tower")
        )
        self._from_vision = projector("embed_vision", vision["hidden_size"], vision["rms_norm_eps"])
        if audio := family.config["audio_config"]:
            from triptych.runners.models.gemma.gemma4_audio import Gemma4AudioTower

            self._audio = Gemma4AudioTower(
                audio, family.processor.audio_options, weights.at("model.audio_tower")
            )
            self._from_audio = projector(
                "embed_audio", audio["output_proj_dims"], audio["rms_norm_eps"]
            )

    def encode(self, units: Sequence[Tensor], run: tower.EncoderPass) -> Sequence[Tensor]:
        return [
            run.linear(self._audio.encode(unit, run), self._from_audio)
            if unit.ndim == 2
            else run.linear(self._vision.encode(unit, run), self._from_vision)
            for unit in units
        ]
