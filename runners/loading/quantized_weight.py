"""Weights that stay quantized in memory, and are dequantized only as they are used."""

import functools
import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

log = logging.getLogger(__name__)

ALL = slice(None)


class QuantFormat(IntEnum):
    """A weight's format, numbered as in csrc/quantized.h and the Triton kernel. 0 means plain."""

    INT4 = 1
    INT8 = 2
    FP8 = 3  # E4M3


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of 4-bit, 8-bit or FP8 codes, with a scale for each row of a group of inputs.

    weight[o, i] = (value of codes[o, i] - zeros[o, groups[i]]) * scales[o, groups[i]]
    """

    kind: QuantFormat
    codes: Tensor  # [outputs, inputs] in uint8; for INT4, two neighbouring inputs share a byte.
    scales: Tensor  # [outputs, groups] in float32
    zeros: Tensor
    groups: Tensor  # [inputs] in int32, in any order

    @classmethod
    def of(
        cls, kind: QuantFormat, values: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor
    ) -> "QuantizedWeight":
        """Builds a weight from a byte for each value, keeping only the groups that are in use."""
        used, groups = torch.unique(groups.long(), return_inverse=True)
        if kind is QuantFormat.INT4:
            values = torch.nn.functional.pad(values, (0, values.shape[1] % 2))
            values = values[:, ::2] | values[:, 1::2] << 4
        scales, zeros = (x[:, used].float().contiguous() for x in (scales, zeros))
        codes = values.clone(memory_format=torch.contiguous_format)
        return cls(kind, codes, scales, zeros, groups.int())

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), len(self.groups)

    def values(self, rows: slice = ALL) -> Tensor:
        """Returns the codes unpacked, with a byte for each value."""
        codes = self.codes[rows]
        if self.kind is not QuantFormat.INT4:
            return codes
        return torch.stack([codes & 15, codes >> 4], -1).flatten(1)[:, : len(self.groups)]

    def dense(self, rows: slice = ALL) -> Tensor:
        values = self.values(rows)
        if self.kind is QuantFormat.FP8:
            values = values.view(torch.float8_e4m3fn)
        zeros = self.zeros[rows].index_select(1, self.groups)
        return (values.float() - zeros) * self.scales[rows].index_select(1, self.groups)


def dequantize(weight: Tensor | QuantizedWeight) -> Tensor:
    return weight.dense() if isinstance(weight, QuantizedWeight) else weight


def packing_of(weight: Tensor | QuantizedWeight) -> Hashable:
    """Returns a key that is equal for weights whose rows can be concatenated as they are."""
    return None if isinstance(weight, Tensor) else (weight.kind, weight.groups.numpy().tobytes())


def widen(weights: Sequence[Tensor | QuantizedWeight]) -> list[Tensor]:
    """Dequantizes weights that one kernel must read together, and says so in the log."""
    if any(isinstance(weight, QuantizedWeight) for weight in weights):
        _warn_of_widening(tuple(weights[0].shape))
    return list(map(dequantize, weights))


@functools.cache  # A mixture has thousands of experts of one shape.
def _warn_of_widening(shape: tuple[int, ...]) -> None:
    log.warning("Packed weights of %s are widened, to be read with others packed unlike.", shape)


def concat_weights(weights: Sequence[Tensor | QuantizedWeight]) -> Tensor | QuantizedWeight:
    """Concatenates weights' rows. The result is quantized only if all are packed alike."""
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized or len(set(map(packing_of, weights))) > 1:
        return torch.cat(widen(weights))
    codes = torch.cat([weight.codes for weight in quantized])
    scales = torch.cat([weight.scales for weight in quantized])
    zeros = torch.cat([weight.zeros for weight in quantized])
    return QuantizedWeight(quantized[0].kind, codes, scales, zeros, quantized[0].groups)
