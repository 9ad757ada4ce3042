"""What the towers of CLIP and SigLIP share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.backends.interface import PackedLinear
from triptych.runners.layers.tower import BlockConfig, BlockNames, EncoderPass, varlen_segments
from triptych.runners.layers.weight_loader import WeightLoader
from triptych.runners.models.pooling.units import Text, unpack_texts


@dataclass(frozen=True)
class DualTowers:
    """The Encoder of a dual encoder. Each tower takes all of its inputs in a batch at once, and
    returns a row for each."""

    pictures: Callable[[Sequence[Tensor], EncoderPass], Tensor]
    texts: Callable[[Sequence[Text], EncoderPass], Tensor]

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        pictures = {place: unit for place, unit in enumerate(units) if unit.ndim == 3}
        texts = {
            place: unpack_texts(unit.cpu().numpy().tobytes())
            for place, unit in enumerate(units)
            if place not in pictures
        }
        embeddings: dict[int, Tensor] = {}
        if pictures:
            rows = functional.normalize(self.pictures(list(pictures.values()), run).float())
            embeddings.update(zip(pictures, torch.split(rows, 1), strict=True))
        if texts:
            each = [text for own in texts.values() for text in own]
            rows = functional.normalize(self.texts(each, run).float())
            counts = [len(own) for own in texts.values()]
            embeddings.update(zip(texts, torch.split(rows, counts), strict=True))
        return [embeddings[place] for place in range(len(units))]


class OneRowEncoder:
    """A tower's blocks, for a model that reads only one row of each sequence.

    The other rows give the last block their keys and values, and skip the rest of it.
    """

    def __init__(
        self, config: dict[str, Any], weights: WeightLoader, norm: str, row: int, causal: bool
    ) -> None:
        """`row` is 0 for a sequence's first, or -1 for its last. Both see all of their sequence."""
        assert row == -1 or not causal
        block = BlockConfig.read(config)
        layers = weights.layers("encoder.layers", config["num_hidden_layers"])
        self._blocks = [BlockNames().load(layer, block) for layer in layers[:-1]]
        self._last = BlockNames().load(layers[-1], block)
        self._norm = weights.norm(norm, block.hidden, block.epsilon)
        self._row = row
        self._causal = causal

    def encode(self, hidden: Tensor, lengths: Sequence[int], run: EncoderPass) -> Tensor:
        """Overwrites `hidden`, and returns [sequences, width] after the final norm."""
        segments = varlen_segments(lengths)
        if self._causal:
            segments = [segment._replace(sees=None) for segment in segments]
        hidden = run.blocks(hidden, self._blocks, segments)
        last = self._last
        qkv = torch.split(run.linear(hidden, last.qkv), list(lengths))
        attended = torch.stack([self._attend(own) for own in qkv])
        rows = torch.stack([own[self._row] for own in torch.split(hidden, list(lengths))])
        rows = run.linear(attended, last.out, add=rows)
        rows = run.linear(run.linear(rows, last.up), last.down, add=rows)
        return run.normalize(rows, self._norm)

    def _attend(self, qkv: Tensor) -> Tensor:
        heads = self._last.heads
        queries, keys, values = qkv.float().view(-1, 3, heads.queries, heads.dim).unbind(1)
        scores: Tensor = (keys * queries[self._row]).sum(2) * heads.dim**-0.5  # [rows, heads]
        return (scores.softmax(0)[:, :, None] * values).sum(0).flatten()


class TextTower:
    """Embeds each text by its last token."""

    def __init__(
        self, config: dict[str, Any], weights: WeightLoader, head: PackedLinear, causal: bool
    ) -> None:
        tables = weights.at("embeddings")
        width = config["hidden_size"]
        length = config["max_position_embeddings"]
        self._words = tables.tensor("token_embedding.weight", config["vocab_size"], width)
        self._positions = tables.float32("position_embedding.weight", length, width)
        self._encoder = OneRowEncoder(config, weights, "final_layer_norm", row=-1, causal=causal)
        self._head = head

    def __call__(self, texts: Sequence[Text], run: EncoderPass) -> Tensor:
        lengths = [len(text) for text in texts]
        integers = run.kernels.integers
        positions = integers(np.concatenate([np.arange(length) for length in lengths]))
        hidden = self._words[integers(np.concatenate(texts)["id"])] + self._positions[positions]
        rows = self._encoder.encode(hidden.to(run.kernels.dtype), lengths, run)
        return run.linear(rows, self._head)
