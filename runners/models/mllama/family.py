"""Llama 3.2 Vision: some of the decoder's layers attend to the pictures, in place of the text."""

from dataclasses import replace

from triptych.runners.interface.errors import SetupError
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.layout import NESTED_NAMES
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.mllama.processor import MllamaProcessor


class Mllama(Llama):
    prefix = "model.language_model"
    renames = NESTED_NAMES
    encoder_prefixes = ("model.vision_model.", "model.multi_modal_projector")
    processor_class = MllamaProcessor
    processor: MllamaProcessor
    encoder_loader = "triptych.runners.models.mllama.tower:MllamaVisionTower"
    layer_loader = "triptych.runners.models.mllama.layers:load_layer"
    state_loader = "triptych.runners.models.mllama.layers:MllamaState"

    def read_decoder_config(self) -> DecoderConfig:
        config = super().read_decoder_config()
        if any(index >= config.layers for index in config.raw["cross_attention_layers"]):
            raise SetupError(f"cross_attention_layers goes past the {config.layers} decoder layers")
        return replace(config, extra_embeddings=8)  # The image token's row is among them.
