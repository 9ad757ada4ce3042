"""Reads some rows and columns of a GPTQ or FP8 weight, without widening it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.loading.quantization import QuantizationConfig
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight


def as_index(numbers: Sequence[int]) -> slice | list[int]:
    return slice(numbers.start, numbers.stop) if isinstance(numbers, range) else list(numbers)


def read_gptq(
    how: QuantizationConfig, tensors: dict[str, Tensor], rows: Sequence[int], columns: range
) -> QuantizedWeight:
    """`qweight` packs neighbouring inputs into a word, and `qzeros` neighbouring outputs."""
    per_word, own = 32 // how.bits, as_index(rows)
    first, skipped = divmod(columns.start, per_word)  # A shard may start within a word.
    words = tensors["qweight"][first : -(-columns.stop // per_word), own]
    values = _unpack(words.T, how.bits)[:, skipped : skipped + len(columns)]
    zeros = (_unpack(tensors["qzeros"], how.bits).int() + how.zero_offset) % (1 << how.bits)
    groups = torch.tensor(columns) // (how.group_size if how.group_size > 0 else columns.stop)
    if "g_idx" in tensors:
        groups = tensors["g_idx"][as_index(columns)]
    kind = QuantFormat.INT4 if how.bits == 4 else QuantFormat.INT8
    return QuantizedWeight.of(kind, values, tensors["scales"].T[own], zeros.T[own], groups)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, lowest bits first."""
    octets = (
        words.clone(memory_format=torch.contiguous_format)
        .flatten()
        .view(torch.uint8)
        .view(len(words), -1)
    )
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def read_fp8(
    how: QuantizationConfig, weight: Tensor, scales: Tensor, rows: Sequence[int], columns: range
) -> QuantizedWeight:
    values = weight.view(torch.uint8)[as_index(rows), as_index(columns)]
    own = scales[torch.tensor(rows) // how.block[0]]
    return QuantizedWeight.of(
        QuantFormat.FP8, values, own, torch.zeros_like(own), torch.tensor(columns) // how.block[1]
    )
