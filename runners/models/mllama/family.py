"""Llama 3.2 Vision: some of the decoder's layers attend to the pictures, in place of the text."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from triptych.runners.interface.errors import SetupError
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.layout import NESTED_NAMES
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.mllama.processor import MllamaProcessor

if TYPE_CHECKING:
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader
    from triptych.runners.layers.workspace import Sublayer


class Mllama(Llama):
    renames = NESTED_NAMES
    encoder_prefixes = ("model.vision_model.", "model.multi_modal_projector")
    processor: MllamaProcessor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.processor = MllamaProcessor(checkpoint)

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.mllama.tower import MllamaVisionTower

        return MllamaVisionTower(self.processor, weights, self.decoder.hidden)

    def read_decoder_config(self) -> DecoderConfig:
        text = self.config["text_config"]
        config = DecoderConfig.read(text, "model.language_model")
        if any(index >= config.layers for index in config.raw["cross_attention_layers"]):
            raise SetupError(f"cross_attention_layers goes past the {config.layers} decoder layers")
        return replace(config, extra_embeddings=8)  # The image token's row is among them.

    def load_layer(self, index: int, weights: WeightLoader) -> list[Sublayer]:
        from triptych.runners.models.mllama.layers import cross_attention_layer

        if index in self.decoder.raw["cross_attention_layers"]:
            return cross_attention_layer(self.decoder, weights)
        return super().load_layer(index, weights)

    def model_state(self, weights: WeightLoader) -> ModelState:
        from triptych.runners.models.mllama.layers import MllamaState

        cross = len(self.decoder.raw["cross_attention_layers"])
        return MllamaState(self.decoder, weights, self.decoder.layers - cross, cross)
