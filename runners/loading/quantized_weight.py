"""Weights that stay in a checkpoint's few bits, and are widened only as they are used."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor


class QuantFormat(IntEnum):
    """Mirrored in csrc/coded.h and by the Triton kernel. 0 means a plain weight."""

    INT4 = 1
    INT8 = 2
    FP8 = 3  # E4M3


@dataclass(frozen=True)
class QuantizedWeight:
    """weight[o, i] = (value of codes[o, i] - zeros[o, groups[i]]) * scales[o, groups[i]]"""

    kind: QuantFormat
    codes: Tensor  # [outputs, inputs] in uint8; for INT4, two neighbouring inputs share a byte.
    scales: Tensor  # [outputs, groups] in float32
    zeros: Tensor
    groups: Tensor  # [inputs] in int32, in any order

    @classmethod
    def of(
        cls, kind: QuantFormat, values: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor
    ) -> "QuantizedWeight":
        """Takes a byte for each value, and keeps only the groups that are in use."""
        used, groups = torch.unique(groups.long(), return_inverse=True)
        if kind is QuantFormat.INT4:
            values = torch.nn.functional.pad(values, (0, values.shape[1] % 2))
            values = values[:, ::2] | values[:, 1::2] << 4
        scales, zeros = (x[:, used].float().contiguous() for x in (scales, zeros))
        return cls(
            kind, values.clone(memory_format=torch.contiguous_format), scales, zeros, groups.int()
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), len(self.groups)

    def values(self) -> Tensor:
        """A byte for each."""
        if self.kind is not QuantFormat.INT4:
            return self.codes
        return torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1)[:, : len(self.groups)]

    def dense(self) -> Tensor:
        values = (
            self.values().view(torch.float8_e4m3fn)
            if self.kind is QuantFormat.FP8
            else self.values()
        )
        return (values.float() - self.zeros[:, self.groups]) * self.scales[:, self.groups]


def dequantize(weight: Tensor | QuantizedWeight) -> Tensor:
    return weight.dense() if isinstance(weight, QuantizedWeight) else weight


def concat_weights(weights: Sequence[Tensor | QuantizedWeight]) -> Tensor | QuantizedWeight:
    """One above the other. They stay coded only if they are all coded alike."""
    first, quantized = (
        weights[0],
        [weight for weight in weights if isinstance(weight, QuantizedWeight)],
    )
    if not isinstance(first, QuantizedWeight) or len(quantized) < len(weights):
        return torch.cat(list(map(dequantize, weights)))
    if any(
        other.kind != first.kind or not torch.equal(other.groups, first.groups)
        for other in quantized
    ):
        return torch.cat(list(map(dequantize, weights)))
    parts = (
        torch.cat([getattr(w, name) for w in quantized]) for name in ("codes", "scales", "zeros")
    )
    return QuantizedWeight(first.kind, *parts, groups=first.groups)  # type: ignore[misc]
