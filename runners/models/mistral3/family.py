"""Mistral 3: a Pixtral tower, at a picture's own shape, in front of a Mistral decoder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych.runners.interface.errors import UnsupportedVariantError
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.layout import NESTED_NAMES
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.mistral3.processor import PixtralProcessor

if TYPE_CHECKING:
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader


class Mistral3(Llama):
    renames = NESTED_NAMES
    encoder_prefixes = ("model.vision_tower.", "model.multi_modal_projector.")
    processor: PixtralProcessor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.processor = PixtralProcessor(checkpoint)

    def read_decoder_config(self) -> DecoderConfig:
        if (kind := self.config["text_config"]["model_type"]) != "mistral":
            raise UnsupportedVariantError(f"a Mistral 3 with the decoder {kind!r} is not supported")
        return DecoderConfig.read(self.config["text_config"], "model.language_model")

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.mistral3.tower import PixtralTower

        return PixtralTower(self.processor, weights, self.decoder)

    def model_state(self, weights: WeightLoader) -> ModelState:
        from triptych.runners.models.mistral3.state import Mistral3State

        return Mistral3State(self.decoder, weights, self.config["image_token_index"])
