"""What a model family provides.

The gateway imports families for their preprocessing, so a family imports torch only inside the
methods that load weights.
"""

from __future__ import annotations

import re
from enum import StrEnum
from typing import TYPE_CHECKING

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.media import Encoding, Vision
from triptych.runners.quantisation import Quantisation
from triptych.runners.sampling import Rules

if TYPE_CHECKING:
    from triptych.runners.layers.decoder import Sublayer
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.weights import Weights

# Matrices that are looked up, or that belong to a mixture of experts.
_NOT_LINEAR = re.compile(r"(embed(ding)?s?|embed_\w+)$|\.experts\.|\.mlp\.gate$")

# As transformers has saved a model that holds a language model and a tower.
NESTED_NAMES = (
    (r"^(model\.)?language_model\.lm_head", "lm_head"),
    (r"^(model\.)?language_model\.(model\.)?", "model.language_model."),
    (r"^(?=vision_|multi_modal_projector|image_newline)", "model."),
)


class Task(StrEnum):
    GENERATE = "generate"
    TRANSCRIPTION = "transcription"
    REALTIME = "realtime"
    EMBED = "embed"


class Family:
    tasks: tuple[Task, ...]
    vision: Vision | None = None
    # Patterns and their replacements, which give a tensor one name however it was saved.
    renames: tuple[tuple[str, str], ...] = ()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.quantisation = checkpoint, Quantisation.read(checkpoint.config)

    @property
    def encoding(self) -> Encoding | None:
        return self.vision

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def linear_shapes(self) -> dict[str, tuple[int, ...]]:
        """The outputs and inputs of each module that an adapter may change."""
        shapes = {}
        for name, shape in self.checkpoint.tensor_shapes().items():
            module, _, kind = self.rename(name).rpartition(".")
            if kind == "weight" and len(shape) == 2:
                shapes[module] = shape
            elif kind == "qweight" and self.quantisation.bits:
                shapes[module] = shape[1], shape[0] * 32 // self.quantisation.bits
        return {name: shape for name, shape in shapes.items() if not _NOT_LINEAR.search(name)}


class Generator(Family):
    """A Llama-like text model. Other families with a decoder override what differs."""

    tasks: tuple[Task, ...] = (Task.GENERATE,)
    rules: Rules | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.decoder = self.read_decoder_config()

    def read_decoder_config(self) -> DecoderConfig:
        return DecoderConfig.read(self.checkpoint.config, "model")

    def load_layer(self, index: int, weights: Weights) -> list[Sublayer]:
        from triptych.runners.layers.llama import llama_layer

        return llama_layer(self.decoder, weights)

    def model_state(self, weights: Weights) -> ModelState:
        from triptych.runners.layers.model_state import ModelState

        return ModelState(self.decoder, weights)

    def linear_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"lm_head": (self.decoder.vocabulary, self.decoder.hidden)} | super().linear_shapes()
