"""Mistral 3: a Pixtral tower, at a picture's own shape, in front of a Mistral decoder."""

from triptych.runners.interface.errors import UnsupportedVariantError
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.layout import NESTED_NAMES
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.mistral3.processor import PixtralProcessor


class Mistral3(Llama):
    prefix = "model.language_model"
    renames = NESTED_NAMES
    encoder_prefixes = ("model.vision_tower.", "model.multi_modal_projector.")
    processor_class = PixtralProcessor
    processor: PixtralProcessor
    encoder_loader = "triptych.runners.models.mistral3.tower:PixtralTower"
    state_loader = "triptych.runners.models.mistral3.state:Mistral3State"

    def read_decoder_config(self) -> DecoderConfig:
        if (kind := self.config["text_config"]["model_type"]) != "mistral":
            raise UnsupportedVariantError(f"a Mistral 3 with the decoder {kind!r} is not supported")
        return super().read_decoder_config()
