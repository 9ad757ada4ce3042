"""BERT's encoder over texts of any lengths, with no padding, and its pooling."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.layers.tower import BlockNames, EncoderPass, varlen_segments
from triptych.runners.layers.weight_loader import WeightLoader, activation_named
from triptych.runners.models.bert.processor import BertProcessor

NAMES = BlockNames(
    "attention.self.query attention.self.key attention.self.value",
    "attention.output.dense",
    "intermediate.dense",
    "output.dense",
    ("attention.output.LayerNorm", "output.LayerNorm"),
    norms_follow=True,
)
POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.amax(0),
}


class BertEncoder:
    def __init__(self, config: dict[str, Any], texts: BertProcessor, weights: WeightLoader):
        self._pool, self._normalizes = POOLINGS[texts.pooling], texts.normalizes
        tables, epsilon = weights.at("embeddings"), config.get("layer_norm_eps", 1e-12)
        self._words = tables.keep("word_embeddings.weight")
        first_type = tables.floats("token_type_embeddings.weight")[0]
        self._positions = tables.floats("position_embeddings.weight") + first_type
        self._norm = tables.norm("LayerNorm", epsilon)
        shape = config["num_attention_heads"], epsilon, activation_named(config["hidden_act"])
        self._blocks = [
            NAMES.load(weights.at(f"encoder.layer.{index}"), *shape)
            for index in range(config["num_hidden_layers"])
        ]

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        marked = [unit.cpu().numpy().view("<i4").ravel() for unit in units]
        texts = [np.split(own, np.flatnonzero(own[1:] < 0) + 1) for own in marked]
        lengths, tokens = [len(text) for own in texts for text in own], np.concatenate(marked)
        words = self._words[run.kernels.integers(np.maximum(tokens, ~tokens))]
        positions = self._positions[
            run.kernels.integers(np.concatenate(list(map(np.arange, lengths))))
        ]
        hidden = run.blocks(
            run.normalize(words + positions, self._norm), self._blocks, varlen_segments(lengths)
        )
        pooled = torch.stack([self._pool(rows) for rows in torch.split(hidden.float(), lengths)])
        pooled = functional.normalize(pooled) if self._normalizes else pooled
        return torch.split(pooled, [len(own) for own in texts])
