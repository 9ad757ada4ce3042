"""LLaVA-1.5 and LLaVA-NeXT: a CLIP tower over square tiles, in front of a Llama-like decoder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych.runners.interface.errors import UnsupportedVariantError
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.layout import NESTED_NAMES
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.llava.processor import LlavaNextProcessor, LlavaProcessor

if TYPE_CHECKING:
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader


class Llava(Llama):
    renames = (*NESTED_NAMES, (r"vision_tower\.vision_model\.", "vision_tower."))
    encoder_prefixes = ("model.vision_tower.", "model.multi_modal_projector.")
    processor_class = LlavaProcessor
    processor: LlavaProcessor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.processor = self.processor_class(checkpoint)

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.llava.tower import ClipVisionTower

        return ClipVisionTower(self.processor, weights, self.decoder.hidden)

    def read_decoder_config(self) -> DecoderConfig:
        text = self.config["text_config"]
        if (kind := text["model_type"]) not in ("llama", "mistral", "qwen2", "qwen3"):
            raise UnsupportedVariantError(f"a LLaVA with the decoder {kind!r} is not supported")
        return DecoderConfig.read(text, "model.language_model")


class LlavaNext(Llava):
    processor_class = LlavaNextProcessor

    def model_state(self, weights: WeightLoader) -> ModelState:
        from triptych.runners.models.llava.state import LlavaNextState

        return LlavaNextState(self.decoder, weights, self.processor.side)
