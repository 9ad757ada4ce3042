"""BERT's encoder over texts of any lengths, with no padding, and its pooling."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.layers.tower import BlockConfig, BlockNames, EncoderPass, varlen_segments
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.bert.processor import BertProcessor

NAMES = BlockNames(
    "attention.self.query attention.self.key attention.self.value",
    "attention.output.dense",
    "intermediate.dense",
    "output.dense",
    ("attention.output.LayerNorm", "output.LayerNorm"),
    post_norm=True,
)
POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.amax(0),
}


class BertEncoder:
    def __init__(self, processor: BertProcessor, weights: WeightLoader) -> None:
        self._pool, self._normalizes = POOLINGS[processor.pooling], processor.normalizes
        config, block = processor.config, BlockConfig.read(processor.config)
        tables, width = weights.at("embeddings"), block.hidden
        self._words = tables.tensor("word_embeddings.weight", config["vocab_size"], width)
        types = tables.float32("token_type_embeddings.weight", config["type_vocab_size"], width)
        length = config["max_position_embeddings"]
        self._positions = tables.float32("position_embeddings.weight", length, width) + types[0]
        self._norm = tables.norm("LayerNorm", width, block.epsilon)
        layers = weights.layers("encoder.layer", config["num_hidden_layers"])
        self._blocks = [NAMES.load(layer, block) for layer in layers]

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        marked = [unit.cpu().numpy().view("<i4").ravel() for unit in units]
        texts = [np.split(own, np.flatnonzero(own[1:] < 0) + 1) for own in marked]
        lengths, tokens = [len(text) for own in texts for text in own], np.concatenate(marked)
        words = self._words[run.kernels.integers(np.maximum(tokens, ~tokens))]
        positions = run.kernels.integers(np.concatenate(list(map(np.arange, lengths))))
        hidden = run.normalize(words + self._positions[positions], self._norm)
        hidden = run.blocks(hidden, self._blocks, varlen_segments(lengths))
        pooled = torch.stack([self._pool(rows) for rows in torch.split(hidden.float(), lengths)])
        pooled = functional.normalize(pooled) if self._normalizes else pooled
        return torch.split(pooled, [len(own) for own in texts])
