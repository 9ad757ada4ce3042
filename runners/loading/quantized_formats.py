"""Reads some rows and columns of a GPTQ or FP8 weight, without dequantizing it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.runners.loading.quantization import QuantizationConfig
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight
from triptych.runners.loading.shard import MatrixSlice


def as_index(numbers: Sequence[int]) -> slice | list[int]:
    return slice(numbers.start, numbers.stop) if isinstance(numbers, range) else list(numbers)


def gptq_shapes(config: QuantizationConfig, outputs: int, inputs: int) -> dict[str, list[int]]:
    """Returns the shapes of the tensors in which GPTQ stores a weight of [outputs, inputs]."""
    per_word = 32 // config.bits
    groups = -(-inputs // config.group_size) if config.group_size > 0 else 1
    input_words, output_words = -(-inputs // per_word), -(-outputs // per_word)
    packed = {"qweight": [input_words, outputs], "qzeros": [groups, output_words]}
    return packed | {"scales": [groups, outputs], "g_idx": [inputs]}


def read_gptq(
    config: QuantizationConfig, tensors: dict[str, Tensor], part: MatrixSlice
) -> QuantizedWeight:
    """Slices a GPTQ weight. `qweight` packs adjacent inputs into a word, and `qzeros` outputs."""
    per_word, rows, columns = 32 // config.bits, as_index(part.rows), part.columns
    first, skipped = divmod(columns.start, per_word)  # A shard may start within a word.
    words = tensors["qweight"][first : -(-columns.stop // per_word), rows]
    values = _unpack(words.T, config.bits)[:, skipped : skipped + len(columns)]
    zeros = (_unpack(tensors["qzeros"], config.bits).int() + config.zero_offset) % 2**config.bits
    groups = torch.tensor(columns) // (config.group_size if config.group_size > 0 else columns.stop)
    if "g_idx" in tensors:
        groups = tensors["g_idx"][as_index(columns)]
    kind = QuantFormat.INT4 if config.bits == 4 else QuantFormat.INT8
    return QuantizedWeight.of(kind, values, tensors["scales"].T[rows], zeros.T[rows], groups)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unpacks words into a byte for each value, along the last axis and lowest bits first."""
    flat = words.clone(memory_format=torch.contiguous_format).flatten()
    octets = flat.view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def read_fp8(
    block: tuple[int, int], weight: Tensor, scales: Tensor, part: MatrixSlice
) -> QuantizedWeight:
    """Slices an FP8 weight that has a scale for each block of [outputs, inputs]."""
    values = weight.view(torch.uint8)[as_index(part.rows), as_index(part.columns)]
    scales = scales[torch.tensor(part.rows) // block[0]]
    groups = torch.tensor(part.columns) // block[1]
    return QuantizedWeight.of(QuantFormat.FP8, values, scales, torch.zeros_like(scales), groups)
