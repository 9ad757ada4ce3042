"""What a model family provides.

The gateway imports families for their preprocessing, so a family imports torch only inside the
methods that load weights.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.layers.decoder_config import DecoderConfig

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from triptych.runners.kernels.interface import Kernels
    from triptych.runners.layers.decoder import DecoderWeights
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.weights import Weights


@dataclass(frozen=True)
class UnitData:
    """A unit's content, as unsigned bytes."""

    data: bytes
    shape: tuple[int, ...]


class Tower(Protocol):
    def encode(self, units: Tensor) -> Tensor:
        """[units, *unit_shape] of bytes to [units, tokens, hidden]."""


class Vision(Protocol):
    """A family's way with pictures."""

    # Changes whenever the same unit would get another embedding from the same weights.
    version: str
    # The special token that the chat template writes for a picture, and that embeddings replace.
    placeholder: str
    unit_shape: tuple[int, ...]
    unit_tokens: int

    def layout(self, width: int, height: int, low_detail: bool) -> tuple[int, ...]:
        """How a picture of this size will be cut."""

    def cut(self, picture: Image, layout: tuple[int, ...]) -> list[UnitData]:
        """An RGB picture's units, in prompt order."""

    def expand(self, layout: tuple[int, ...]) -> str:
        """What a picture becomes in the prompt: `unit_tokens` placeholders a unit, and markers."""

    def load_tower(self, weights: Weights, kernels: Kernels, max_units: int) -> Tower: ...


class Family:
    """A Llama-like text model. Other families override what differs."""

    vision: Vision | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.decoder = self.read_decoder_config()

    def read_decoder_config(self) -> DecoderConfig:
        return DecoderConfig.read(self.checkpoint.config, "model")

    def model_state(self, weights: DecoderWeights, context_length: int) -> ModelState:
        from triptych.runners.layers.model_state import SpliceState

        return SpliceState(weights, context_length)
