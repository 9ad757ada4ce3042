"""Qwen2-Audio: Whisper's encoder in front of a Qwen2 decoder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.layout import NESTED_NAMES
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.qwen2_audio.processor import Qwen2AudioProcessor

if TYPE_CHECKING:
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader


class Qwen2Audio(Llama):
    renames = (*NESTED_NAMES, (r"^audio_tower", "model.audio_tower"))
    encoder_prefixes = ("model.audio_tower.", "model.multi_modal_projector.")
    processor: Qwen2AudioProcessor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.processor = Qwen2AudioProcessor(checkpoint)

    def read_decoder_config(self) -> DecoderConfig:
        return DecoderConfig.read(self.config["text_config"], "model.language_model")

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.qwen2_audio.tower import Qwen2AudioTower

        return Qwen2AudioTower(self.processor, weights, self.decoder.hidden)
