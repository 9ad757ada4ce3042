"""Encodes units of texts: runs a model over all their tokens, and makes one row of each text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.layers.tower import EncoderPass
from triptych.runners.models.pooling.config import PoolingConfig
from triptych.runners.models.pooling.units import Text, unpack_texts

Backbone = Callable[[Sequence[Text], EncoderPass], Tensor]  # It returns [tokens, hidden].
# From each text's hidden states, a head makes [texts, width] in float32.
Head = Callable[[Sequence[Text], Sequence[Tensor], EncoderPass], Tensor]


@dataclass(frozen=True)
class TextEncoder:
    """The Encoder of an embedder or a cross-encoder. Texts are laid end to end, unpadded."""

    backbone: Backbone
    head: Head

    def encode(self, units: Sequence[Tensor], run: EncoderPass) -> Sequence[Tensor]:
        by_unit = [unpack_texts(unit.cpu().numpy().tobytes()) for unit in units]
        texts = [text for own in by_unit for text in own]
        states = torch.split(self.backbone(texts, run), [len(text) for text in texts])
        return torch.split(self.head(texts, states, run), [len(own) for own in by_unit])


@dataclass(frozen=True)
class Pooler:
    """An embedder's Head."""

    config: PoolingConfig

    def __call__(self, texts: Sequence[Text], states: Sequence[Tensor], _: EncoderPass) -> Tensor:
        skipped = (int(np.count_nonzero(text["unpooled"])) for text in texts)
        pooled = torch.stack(list(map(self._pool, states, skipped)))
        return functional.normalize(pooled) if self.config.normalizes else pooled

    def _pool(self, states: Tensor, skipped: int) -> Tensor:
        rows = states[skipped:]
        match self.config.mode:
            case "cls":
                return rows[0].float()
            case "lasttoken":
                return rows[-1].float()
            case "max":
                return rows.amax(0).float()
            case "weightedmean":  # A token's weight is its position, from 1.
                weights = torch.arange(skipped + 1.0, len(states) + 1, device=rows.device)
                return (rows * weights[:, None]).sum(0) / weights.sum()
            case "mean_sqrt_len_tokens":
                return rows.sum(0, dtype=torch.float32).div_(len(rows) ** 0.5)
        return rows.mean(0, dtype=torch.float32)
