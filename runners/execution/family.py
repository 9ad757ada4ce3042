"""What the runners ask of a model family. The families themselves are in runners/models.

The gateway imports families for their preprocessing, and must not import torch. So a family names
each class or function that loads weights, as "module:name", and that is imported on first use. Each
of these loaders takes the family, and then the arguments of the method that calls it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from triptych.runners.execution.decoder_sizes import read_decoder_sizes
from triptych.runners.execution.sampling import LogitsProcessor
from triptych.runners.interface.media import EncoderSpec, MediaProcessor
from triptych.runners.interface.task import Task
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.layout import WeightLayout

if TYPE_CHECKING:
    from triptych.runners.layers.decoder import DecoderLayers
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.layers.mtp import MtpHead
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader
    from triptych.runners.layers.workspace import Sublayer

VLLM_TIER = "vllm"


class ModelFamily(WeightLayout):
    """One checkpoint, as its architecture reads it. It holds no weights."""

    # Or "transformers", for a model that runs on that library's own modules. Or VLLM_TIER, for one
    # whose LM vLLM runs; its tower, if it has one, is native.
    tier = "native"
    tasks: tuple[Task, ...]
    processor: MediaProcessor | None = None  # For a model that takes media in a chat.
    encoder_loader: str

    @property
    def encoder_spec(self) -> EncoderSpec | None:
        """The units that the model's encoder takes; None for a text-only model."""
        return self.processor

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        """Loads the tower and projector of a family that has an `encoder_spec`."""
        return cast("Encoder", resolve_name(self.encoder_loader)(self, weights))


class DecoderFamily(ModelFamily, ABC):
    """A family whose decoder runs on LM replicas. It generates, unless it has a pooling head."""

    tasks: tuple[Task, ...] = (Task.GENERATE,)
    logits_processor: LogitsProcessor | None = None
    decoder_loader = ""  # For a family that loads its LM whole, and so needs none of the others.
    layer_loader: str
    state_loader = "triptych.runners.layers.model_state:ModelState"
    mtp_loader = ""
    # For a reranker that keeps its LM head: the token for "relevant", and perhaps its opposite.
    score_tokens: tuple[int, ...] = ()

    def __init__(self, checkpoint: Checkpoint, on_vllm: bool = False) -> None:
        """`on_vllm` reads only the decoder's sizes, so nothing that our LM lacks is refused."""
        super().__init__(checkpoint, on_vllm)
        if on_vllm:
            self.tier = VLLM_TIER
            self.decoder = read_decoder_sizes(self.text_config)
        else:
            self.decoder = self.read_decoder_config()

    @abstractmethod
    def read_decoder_config(self) -> DecoderConfig: ...

    @property
    def embedding_width(self) -> int:
        """The number of values in one row of a unit's embedding."""
        return self.decoder.hidden

    def load_decoder(self, weights: WeightLoader) -> tuple[DecoderLayers, ModelState]:
        """Loads the LM. A native family gives its parts through the next three methods."""
        from triptych.runners.layers.decoder import DecoderWeights

        if self.decoder_loader:
            layers, state = resolve_name(self.decoder_loader)(self, weights)
            return layers, state
        return DecoderWeights(self, weights), self.model_state(weights)

    def load_layer(self, index: int, weights: WeightLoader) -> list[Sublayer]:
        return list(resolve_name(self.layer_loader)(self, index, weights))

    def model_state(self, weights: WeightLoader) -> ModelState:
        return cast("ModelState", resolve_name(self.state_loader)(self, weights))

    def load_mtp_head(self, weights: WeightLoader) -> MtpHead | None:
        """Loads the checkpoint's own head for drafting tokens, if it has one."""
        return resolve_name(self.mtp_loader)(self, weights) if self.mtp_loader else None

    def linear_shapes(self) -> dict[str, tuple[int, ...]]:
        if self.decoder.pooling_head:
            return {name: s for name, s in super().linear_shapes().items() if name != "lm_head"}
        return {"lm_head": (self.decoder.vocab_size, self.decoder.hidden)} | super().linear_shapes()
