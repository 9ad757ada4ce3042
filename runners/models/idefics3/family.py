"""Idefics3 and SmolVLM: a SigLIP tower over square tiles, in front of a Llama decoder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.idefics3.processor import Idefics3Processor
from triptych.runners.models.llama.family import Llama

if TYPE_CHECKING:
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader


class Idefics3(Llama):
    processor: Idefics3Processor
    encoder_prefixes = ("model.vision_model.", "model.connector.")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.processor = Idefics3Processor(checkpoint)

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.idefics3.tower import SiglipVisionTower

        return SiglipVisionTower(self.processor, weights, self.decoder.hidden)

    def read_decoder_config(self) -> DecoderConfig:
        return DecoderConfig.read(self.config["text_config"], "model.text_model")
