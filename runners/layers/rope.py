"""Rotary position embeddings."""

import math
from typing import Any

import torch
from torch import Tensor

from triptych.runners.backends.interface import Kernels
from triptych.runners.layers.decoder_config import DecoderConfig

# The table grows by pages of this many positions, so a row's bits never depend on its length.
PAGE = 4096


class RotaryEmbedding:
    """A table of cosines and then sines, which gives every batch the same bits."""

    def __init__(self, config: DecoderConfig, kernels: Kernels) -> None:
        self._frequencies, self._gain = _frequencies(config.rope, config.rotary_dim)
        self._table = kernels.buffer(0, config.rotary_dim)
        self._upload = kernels.upload

    def up_to(self, positions: int) -> Tensor:
        if positions > len(self._table):
            starts = range(len(self._table), max(positions, 2 * len(self._table)), PAGE)
            self._table = torch.cat([self._table, *map(self._page, starts)])
        return self._table

    def _page(self, start: int) -> Tensor:
        angles = torch.outer(torch.arange(start, start + PAGE).float(), self._frequencies)
        page = torch.cat([angles.cos(), angles.sin()], dim=1) * self._gain
        return self._upload(page.to(self._table.dtype))


def inverse_frequencies(theta: float, dim: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, dim, 2).float() / max(1, dim))


def _frequencies(rope: dict[str, Any], dim: int) -> tuple[Tensor, float]:
    """Returns RoPE's inverse frequencies, and a factor for the cosines and sines."""
    frequencies = inverse_frequencies(rope["rope_theta"], dim)
    kind = rope["rope_type"]
    factor = rope.get("factor", 1.0)
    gain = 1.0
    if kind == "default":
        return frequencies, gain
    if kind == "proportional":  # Only the fastest waves turn.
        frequencies[int(rope.get("partial_rotary_factor", 1) * dim // 2) :] = 0
        return frequencies / factor, gain
    # Slow waves are stretched, fast ones kept, and those between blended.
    kept = torch.zeros(dim // 2)
    trained = rope["original_max_position_embeddings"]
    if kind == "llama3":
        low = rope["low_freq_factor"]
        high = rope["high_freq_factor"]
        kept = (trained * frequencies / (2 * math.pi) - low) / (high - low)
    elif kind == "yarn":
        first, last = (
            dim * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(rope["rope_theta"]))
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, dim - 1)
        kept = 1 - (torch.arange(dim // 2) - first) / (last - first or 0.001)
        gain = rope.get("attention_factor") or 0.1 * math.log(max(1, factor)) + 1
    return torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1)), gain
