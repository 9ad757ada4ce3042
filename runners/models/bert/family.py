"""BERT, pooled as sentence-transformers would. It is all encoder, so it has no KV cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.media import EncoderSpec
from triptych.runners.interface.task import Task
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.models.bert.processor import BertProcessor

if TYPE_CHECKING:
    from triptych.runners.layers.tower import Encoder
    from triptych.runners.layers.weight_loader import WeightLoader


class Bert(ModelFamily):
    tasks, encoder_prefixes = (Task.EMBED,), ("",)
    renames = ((r"^bert\.", ""), (r"\.gamma$", ".weight"), (r"\.beta$", ".bias"))

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.texts = BertProcessor(checkpoint)

    def load_encoder(self, weights: WeightLoader) -> Encoder:
        from triptych.runners.models.bert.tower import BertEncoder

        return BertEncoder(self.texts, weights)

    @property
    def encoder_spec(self) -> EncoderSpec:
        return self.texts
