"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5: pictures at their own resolution, under M-RoPE."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.qwen_vl.processor import (
    Qwen2VlProcessor,
    Qwen3VlProcessor,
    Qwen25VlProcessor,
)

if TYPE_CHECKING:
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.layers.mtp import MtpHead
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader
    from triptych.runners.layers.workspace import Sublayer


SAVED_NAMES = (
    (r"^visual\.", "model.visual."),
    (r"^model\.(?=layers|norm|embed_tokens)", "model.language_model."),
)


class Qwen25Vl(Llama):
    renames, encoder_prefixes = SAVED_NAMES, ("model.visual.",)
    processor_class, interleaved = Qwen25VlProcessor, False
    mrope_section = (16, 24, 24)  # The default, which transformers keeps in the model's code.
    processor: Qwen25VlProcessor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.processor = self.processor_class(checkpoint)
        self._levels = len(self.processor.tower_config.get("deepstack_visual_indexes", ()))

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.qwen_vl.tower import Qwen25VisionTower

        return Qwen25VisionTower(self.processor, weights.at("model.visual"))

    def read_decoder_config(self) -> DecoderConfig:
        text = {"norm_topk_prob": True} | self.config["text_config"]
        config = DecoderConfig.read(text, "model.language_model")
        return replace(config, rope={"mrope_section": self.mrope_section} | config.rope)

    def load_layer(self, index: int, weights: WeightLoader) -> list[Sublayer]:
        from triptych.runners.models.qwen_vl.state import DeepStackInput

        return super().load_layer(index, weights) + [DeepStackInput(index)] * (index < self._levels)

    def model_state(self, weights: WeightLoader) -> ModelState:
        from triptych.runners.models.qwen_vl.state import MropeState

        return MropeState(self.decoder, weights, self._levels, self.interleaved)


class Qwen2Vl(Qwen25Vl):
    processor_class = Qwen2VlProcessor

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.qwen_vl.tower import Qwen2VisionTower

        return Qwen2VisionTower(self.processor, weights.at("model.visual"))


class Qwen3Vl(Qwen25Vl):
    processor_class, interleaved, mrope_section = Qwen3VlProcessor, True, (24, 20, 20)

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.qwen_vl.tower import Qwen3VisionTower

        return Qwen3VisionTower(self.processor, weights.at("model.visual"))


class Qwen35(Qwen3Vl):
    """Qwen3.5, in which three of every four layers are recurrent, as their tensors show."""

    mrope_section = (11, 11, 10)

    def read_decoder_config(self) -> DecoderConfig:
        return replace(super().read_decoder_config(), norm_offset=1.0, gated_attention=True)

    def load_mtp_head(self, weights: WeightLoader) -> MtpHead | None:
        from triptych.runners.models.qwen_vl.mtp import load_mtp_head

        return (
            load_mtp_head(self.decoder, weights.at("mtp")) if "mtp.fc.weight" in weights else None
        )
