"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5: pictures at their own resolution, under M-RoPE."""

from dataclasses import replace

from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.models.llama.family import Llama
from triptych.runners.models.qwen_vl.processor import (
    Qwen2VlProcessor,
    Qwen3VlProcessor,
    Qwen25VlProcessor,
)


class Qwen25Vl(Llama):
    prefix = "model.language_model"
    renames: tuple[tuple[str, str], ...] = (
        (r"^visual\.", "model.visual."),
        (r"^model\.(?=layers|norm|embed_tokens)", "model.language_model."),
    )
    encoder_prefixes = ("model.visual.",)
    processor_class: type[Qwen25VlProcessor] = Qwen25VlProcessor
    processor: Qwen25VlProcessor
    encoder_loader = "triptych.runners.models.qwen_vl.tower:Qwen25VisionTower"
    layer_loader = "triptych.runners.models.qwen_vl.state:load_layer"
    state_loader = "triptych.runners.models.qwen_vl.state:MropeState"
    interleaved = False
    mrope_section = (16, 24, 24)  # The default, which transformers keeps in the model's code.

    @property
    def deepstack_layers(self) -> list[int]:
        """The tower's layers whose features are added to the decoder's first layers."""
        return list(self.processor.tower_config.get("deepstack_visual_indexes", ()))

    @property
    def embedding_width(self) -> int:
        """A row is the decoder's input, and then each DeepStack level."""
        return self.decoder.hidden * (1 + len(self.deepstack_layers))

    def read_decoder_config(self) -> DecoderConfig:
        text = {"norm_topk_prob": True} | self.config["text_config"]
        config = DecoderConfig.read(text, self.prefix)
        return replace(config, rope={"mrope_section": self.mrope_section} | config.rope)


class Qwen2Vl(Qwen25Vl):
    processor_class: type[Qwen25VlProcessor] = Qwen2VlProcessor
    encoder_loader = "triptych.runners.models.qwen_vl.tower:Qwen2VisionTower"


class Qwen3Vl(Qwen25Vl):
    processor_class = Qwen3VlProcessor
    encoder_loader = "triptych.runners.models.qwen_vl.tower:Qwen3VisionTower"
    interleaved = True
    mrope_section = (24, 20, 20)


class Qwen35(Qwen3Vl):
    """Qwen3.5, in which three of every four layers are recurrent, as their tensors show."""

    mtp_loader = "triptych.runners.models.qwen_vl.mtp:load_mtp_head"
    mrope_section = (11, 11, 10)

    def read_decoder_config(self) -> DecoderConfig:
        return replace(super().read_decoder_config(), norm_offset=1.0, gated_attention=True)
