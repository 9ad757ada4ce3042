"""Llama, and the text models that share its layers: Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych.runners.execution.family import DecoderFamily
from triptych.runners.layers.decoder_config import DecoderConfig

if TYPE_CHECKING:
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.layers.weight_loader import WeightLoader
    from triptych.runners.layers.workspace import Sublayer


class Llama(DecoderFamily):
    """A Llama-like decoder. Families that have one subclass this and override what differs."""

    def read_decoder_config(self) -> DecoderConfig:
        return DecoderConfig.read(self.config, "model")

    def load_layer(self, index: int, weights: WeightLoader) -> list[Sublayer]:
        from triptych.runners.models.llama.layers import llama_layer

        return llama_layer(self.decoder.for_layer(index), weights)

    def model_state(self, weights: WeightLoader) -> ModelState:
        from triptych.runners.layers.model_state import ModelState

        return ModelState(self.decoder, weights)
