"""Packed weights and experts for our own Triton product, which takes every format."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from triptych.runners.backends.cuda.launches import block_size
from triptych.runners.backends.cuda.triton_kernels import matmul
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight

MAX_PADDING = 1 / 8  # A smaller step is taken if padding the groups would add more than this.


@dataclass(frozen=True)
class StackedWeights:
    """Weights of one shape: one, or one for each expert.

    The product takes `step` inputs at a time, which are all of one group. Where a checkpoint's are
    not, as with activation order, the weight's columns are sorted by group and padded.
    """

    inputs: int
    step: int
    weights: Tensor  # [count, outputs, columns or their codes]
    quant_format: int = 0  # A QuantFormat, or 0 for plain weights.
    scales: Tensor | None = None  # [count, groups, outputs]
    zeros: Tensor | None = None
    groups: Tensor | None = None  # [count, steps]
    order: Tensor | None = None  # [count, columns]: each one's input, or -1 for padding.

    @classmethod
    def plain(cls, weights: Tensor) -> "StackedWeights":
        return cls(weights.shape[2], 128 // weights.itemsize, weights)

    @classmethod
    def packed(
        cls, weights: Sequence[QuantizedWeight], device: torch.device, dtype: torch.dtype
    ) -> "StackedWeights":
        inputs = weights[0].shape[1]
        kind = weights[0].kind
        counts = weights[0].groups.bincount()
        steps = (n for n in (128, 64, 32) if n * dtype.itemsize <= 256)
        step = next((n for n in steps if (-counts % n).sum() <= MAX_PADDING * inputs), 16)
        orders, groups = zip(*(_by_group(w.groups.numpy().tobytes(), step) for w in weights))  # noqa: B905
        order = None
        codes = [w.codes for w in weights]
        if not all(each[:inputs].equal(torch.arange(inputs)) for each in orders):
            order = pad_sequence(list(orders), True, -1)
            codes = [_reordered(w, columns) for w, columns in zip(weights, order, strict=True)]

        def stack(tables: Sequence[Tensor]) -> Tensor:
            """With activation order, two experts' shards may have different numbers of groups."""
            return pad_sequence(list(tables), True).to(device).contiguous()

        return cls(
            inputs,
            step,
            torch.stack(codes).to(device),
            int(kind),
            stack([w.scales.T for w in weights]),
            None if kind is QuantFormat.FP8 else stack([w.zeros.T for w in weights]),
            stack(groups),
            None if order is None else order.to(device, torch.int32),
        )

    def multiply(self, x: Tensor, edges: Tensor | None = None) -> Tensor:
        count, outputs, _ = self.weights.shape
        rows = len(x)
        tile, columns = (16, 32) if rows <= 16 * count else (64, 256 // x.itemsize)
        # Each expert may have one tile that it does not fill.
        tiles = min(rows, triton.cdiv(rows, tile) + count - 1)
        out = x.new_empty(rows, outputs)
        matmul.grouped_matmul[tiles, triton.cdiv(outputs, columns)](
            x, self.weights, self.scales, self.zeros, self.groups, self.order, out, edges, rows,
            COUNT=count, OUTPUTS=outputs, INPUTS=self.inputs,
            STORED=self.inputs if self.order is None else self.order.shape[1],
            GROUPS=0 if self.scales is None else self.scales.shape[1], FORMAT=self.quant_format,
            EXPERTS=block_size(count), ROWS=tile, COLUMNS=columns, STEP=self.step,
            num_warps=4 if tile == 16 else 8, num_stages=3 if tile == 16 else 2,
        )  # fmt: skip
        return out


@functools.lru_cache(8)  # A mixture's thousands of experts mostly have the same groups.
def _by_group(groups_bytes: bytes, step: int) -> tuple[Tensor, Tensor]:
    """Returns the inputs with each group's padded by -1 to whole steps, and each step's group."""
    groups = torch.frombuffer(bytearray(groups_bytes), dtype=torch.int32)
    counts = groups.bincount()
    ranked, inputs = groups.sort(stable=True)
    padding = -counts % step
    order = torch.full((len(groups) + int(padding.sum()),), -1)
    order[torch.arange(len(groups)) + (padding.cumsum(0) - padding)[ranked]] = inputs
    return order, groups[order[::step]]


def _reordered(weight: QuantizedWeight, order: Tensor) -> Tensor:
    values = pad(weight.values(), (0, 1))[:, order]  # So -1 picks a zero.
    return values[:, ::2] | values[:, 1::2] << 4 if weight.kind is QuantFormat.INT4 else values
