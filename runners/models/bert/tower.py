"""The layers of BERT and its relatives, and the classifier of a cross-encoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych.runners.layers.tower import BlockConfig, BlockNames, EncoderPass, varlen_segments
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.bert.config import classifier_modules, padding_token
from triptych.runners.models.bert.relative_attention import RelativeAttention
from triptych.runners.models.pooling.encoder import Pooler, TextEncoder
from triptych.runners.models.pooling.family import Embedder, PoolingFamily
from triptych.runners.models.pooling.units import Text

NAMES = BlockNames(
    "attention.self.query attention.self.key attention.self.value",
    "attention.output.dense",
    "intermediate.dense",
    "output.dense",
    ("attention.output.LayerNorm", "output.LayerNorm"),
    post_norm=True,
)
MPNET_NAMES = replace(
    NAMES,
    qkv="attention.attn.q attention.attn.k attention.attn.v",
    out="attention.attn.o",
    norms=("attention.LayerNorm", "output.LayerNorm"),
)


def load_embedder(family: Embedder, weights: WeightLoader) -> TextEncoder:
    return TextEncoder(BertBackbone(family.config, weights), Pooler(family.pooling))


def load_cross_encoder(family: PoolingFamily, weights: WeightLoader) -> TextEncoder:
    return TextEncoder(BertBackbone(family.config, weights), Classifier(family.config, weights))


class BertBackbone:
    """Turns texts into hidden states. MPNet has relative positions too, and no token types."""

    def __init__(self, config: dict[str, Any], weights: WeightLoader) -> None:
        block = BlockConfig.read(config)
        is_mpnet = config["model_type"] == "mpnet"
        tables = weights.at("embeddings")
        width = block.hidden
        self._words = tables.tensor("word_embeddings.weight", config["vocab_size"], width)
        length = config["max_position_embeddings"]
        self._padding = padding_token(config)
        self._positions = tables.float32("position_embeddings.weight", length, width)
        self._types: Tensor | None = None
        if not is_mpnet:
            count = config["type_vocab_size"]
            self._types = tables.float32("token_type_embeddings.weight", count, width)
        self._norm = tables.norm("LayerNorm", width, block.epsilon)
        self._relative = RelativeAttention(weights, block.heads, length) if is_mpnet else None
        layers = weights.layers("encoder.layer", config["num_hidden_layers"])
        self._blocks = [(MPNET_NAMES if is_mpnet else NAMES).load(w, block) for w in layers]

    def __call__(self, texts: Sequence[Text], run: EncoderPass) -> Tensor:
        tokens = np.concatenate(texts)
        lengths = [len(text) for text in texts]
        integers = run.kernels.integers
        added = self._positions[integers(np.concatenate(list(map(self._positions_of, texts))))]
        if self._types is not None:
            added += self._types[integers(tokens["type"])]
        hidden = run.normalize(self._words[integers(tokens["id"])] + added, self._norm)
        if self._relative:
            return run.blocks_with(hidden, self._blocks, self._relative.within(lengths))
        return run.blocks(hidden, self._blocks, varlen_segments(lengths))

    def _positions_of(self, text: Text) -> NDArray[np.int64]:
        if self._padding is None:
            return np.arange(len(text), dtype=np.int64)
        counted = text["id"] != self._padding
        return np.array(np.cumsum(counted) * counted + self._padding, np.int64)


class Classifier:
    """A cross-encoder's Head. Its logit is summed in float32, so that close scores do not tie."""

    def __init__(self, config: dict[str, Any], weights: WeightLoader) -> None:
        dense, last = classifier_modules(config)
        width = config["hidden_size"]
        self._dense = weights.sensitive_linear(dense, width, width)
        self._weight = weights.float32(f"{last}.weight", 1, width)
        self._bias = weights.float32(f"{last}.bias", 1)

    def __call__(self, _: Sequence[Text], states: Sequence[Tensor], run: EncoderPass) -> Tensor:
        features = run.linear(torch.stack([rows[0] for rows in states]), self._dense).float().tanh()
        return (features * self._weight).sum(1, keepdim=True) + self._bias
