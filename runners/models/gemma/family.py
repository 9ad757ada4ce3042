"""Gemma 3 and Gemma 4. Most layers have a sliding window, and each kind has its own RoPE."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.media import Modality
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.layout import NESTED_NAMES
from triptych.runners.models.gemma.processor import MOST_TOKENS, Gemma3Processor, Gemma4Processor
from triptych.runners.models.llama.family import Llama

if TYPE_CHECKING:
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader
    from triptych.runners.layers.workspace import Sublayer


class Gemma3Text(Llama):
    prefix, norm_offset = "model", 1.0
    placeholders: tuple[int, ...] = ()

    def read_decoder_config(self) -> DecoderConfig:
        text = self.config.get("text_config", self.config)
        if text["use_bidirectional_attention"] in (True, "all"):
            raise SetupError("a Gemma whose text attends both ways cannot generate")
        own = {int(index): sizes for index, sizes in text.get("per_layer_config", {}).items()}
        self.layer_configs = [
            self._read_layer(text | own.get(index, {}), kind).for_layer(index)
            for index, kind in enumerate(text["layer_types"])
        ]
        window = next(filter(None, (layer.window for layer in self.layer_configs)), None)
        softcap = text["final_logit_softcapping"] or 0.0
        return replace(self.layer_configs[0], window=window, logit_softcap=softcap)

    def _read_layer(self, text: dict[str, Any], kind: str) -> DecoderConfig:
        own = {
            "rope_parameters": text["rope_parameters"][kind],
            "hidden_act": text["hidden_activation"],
        }
        config = DecoderConfig.read(text | own, self.prefix, "gelu_pytorch_tanh")
        return replace(config, norm_offset=self.norm_offset)

    def load_layer(self, index: int, weights: WeightLoader) -> list[Sublayer]:
        from triptych.runners.models.gemma.layers import gemma3_layer

        return gemma3_layer(self.layer_configs[index], weights)

    def model_state(self, weights: WeightLoader) -> ModelState:
        from triptych.runners.models.gemma.state import GemmaState

        return GemmaState(self.decoder, self.layer_configs, weights, self.placeholders)


class Gemma3(Gemma3Text):
    prefix = "model.language_model"
    renames = (*NESTED_NAMES, (r"vision_tower\.vision_model\.", "vision_tower."))
    encoder_prefixes = ("model.vision_tower.", "model.multi_modal_projector.")
    processor: Gemma3Processor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.processor = Gemma3Processor(checkpoint)
        tokens, placeholder = self.config["mm_tokens_per_image"], self.config["image_token_index"]
        self.placeholders = (placeholder,) * (placeholder >= self.decoder.vocab_size)
        # With a tower, transformers leaves the logits uncapped.
        self.decoder = replace(self.decoder, bidirectional_tokens=tokens, logit_softcap=0.0)

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.gemma.gemma3_tower import Gemma3Tower

        return Gemma3Tower(self.processor, weights, self.decoder.hidden)


class Gemma4Text(Gemma3Text):
    norm_offset = 0.0

    def load_layer(self, index: int, weights: WeightLoader) -> list[Sublayer]:
        from triptych.runners.models.gemma.layers import gemma4_layer

        return gemma4_layer(self.layer_configs, index, weights, weights.from_root(self.prefix))


class Gemma4(Gemma4Text):
    prefix = "model.language_model"
    encoder_prefixes = tuple(
        f"model.{name}." for name in ("vision_tower", "embed_vision", "audio_tower", "embed_audio")
    )
    processor: Gemma4Processor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.processor = Gemma4Processor(checkpoint)
        self.placeholders = tuple(self.config[f"{kind}_token_id"] for kind in Modality)
        tokens = MOST_TOKENS * self.processor.bidirectional
        self.decoder = replace(
            self.decoder, bidirectional_tokens=tokens, bidirectional_in_full_layers=False
        )

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.gemma.gemma4_towers import Gemma4Towers

        return Gemma4Towers(self.processor, weights, self.decoder.hidden)

    def linear_shapes(self) -> dict[str, tuple[int, ...]]:
        """The audio tower is not on our kernels, so no adapter can change it."""
        shapes = super().linear_shapes()
        return {name: shape for name, shape in shapes.items() if ".audio_tower." not in name}
