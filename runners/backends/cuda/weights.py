"""Packed weights and experts for torch's tensor-core products, and the choice of a product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from triptych.runners.backends.cuda import launches
from triptych.runners.backends.cuda.choices import Kernel, KernelChoices
from triptych.runners.backends.cuda.stacked_weights import StackedWeights
from triptych.runners.backends.cuda.triton_kernels import matmul
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight, widen

# Torch's int4 product unpacks the weight anew for every 16 rows. For more rows than this, the
# weight is widened once, and cuBLAS multiplies.
MAX_INT4_ROWS = 32
INT4_GROUP_SIZES = (256, 128, 64, 32)
INT4_TILE = 128
FP8_BLOCK = 128
MAX_GROUPED_EXPERTS = 1023  # The limit of torch's grouped products.


class Weights(Protocol):
    """A packed weight on the device, or one weight for each expert."""

    def multiply(self, x: Tensor, edges: Tensor | None = None) -> Tensor:
        """Returns x @ weight.T. Expert e takes rows edges[e] up to edges[e + 1], in int32."""


class Int4Weight:
    """A weight for torch's int4 product, which computes (code - 8) * scale + zero in bfloat16."""

    def __init__(self, weight: QuantizedWeight, group_size: int, device: torch.device) -> None:
        groups, order = weight.groups.sort(stable=True)
        self._order = None if groups.equal(weight.groups) else order.to(device)
        values = weight.values().to(device)
        groups = groups[::group_size]
        values = values if self._order is None else values[:, self._order]
        pairs = (values[:, ::2] << 4 | values[:, 1::2]).contiguous()
        self._words = torch._convert_weight_to_int4pack(pairs, INT4_TILE // 16)
        scales = weight.scales.T[groups]
        zeros = weight.zeros.T[groups]
        both = torch.stack([scales, (8 - zeros) * scales], dim=2)
        self._scales_and_zeros = both.to(device, torch.bfloat16).contiguous()
        self._shape = weight.shape
        self._group_size = group_size

    @staticmethod
    def group_size(weight: QuantizedWeight) -> int | None:
        """Returns the largest size that torch takes and that divides every group, if one does."""
        if (
            weight.kind is not QuantFormat.INT4
            or weight.shape[0] % 8
            or weight.shape[1] % INT4_TILE
        ):
            return None
        counts = weight.groups.bincount()
        return next((size for size in INT4_GROUP_SIZES if not (counts % size).any()), None)

    def multiply(self, x: Tensor, edges: Tensor | None = None) -> Tensor:
        x = x if self._order is None else x.index_select(1, self._order)
        words = self._words
        size = self._group_size
        tables = self._scales_and_zeros
        if len(x) <= MAX_INT4_ROWS:
            return torch._weight_int4pack_mm(x, words, size, tables)
        wide = x.new_empty(self._shape)
        matmul.dequantize_int4[words.shape[:2]](words, tables, wide, *self._shape, size)
        return x @ wide.T


class Fp8Weights:
    """Weights for torch's scaled products. Activations are rounded to FP8 for them, with a scale
    for each row and each of the weight's groups of inputs."""

    def __init__(self, weights: Sequence[QuantizedWeight], device: torch.device) -> None:
        codes = torch.stack([w.codes for w in weights]).to(device)
        self._columns = codes.view(torch.float8_e4m3fn).mT  # [count, inputs, outputs]
        self._scales = torch.stack([w.scales.T for w in weights]).to(device).contiguous()

    @staticmethod
    def kernel_for(weights: Sequence[QuantizedWeight], experts: bool) -> Kernel | None:
        outputs, inputs = weights[0].shape
        if weights[0].kind is not QuantFormat.FP8 or outputs % 16 or inputs % 16:
            return None
        if all(w.scales.shape[1] == 1 for w in weights):
            return Kernel.FP8_GROUPED if experts else Kernel.FP8
        if experts or inputs % FP8_BLOCK:
            return None
        in_blocks = weights[0].groups.equal(torch.arange(inputs, dtype=torch.int32) // FP8_BLOCK)
        return Kernel.FP8_BLOCKS if in_blocks else None

    def multiply(self, x: Tensor, edges: Tensor | None = None) -> Tensor:
        rows = len(x)
        groups = self._scales.shape[1]
        # With blocks, cuBLAS needs each group's scales to start on 16 bytes.
        codes, scales = launches.quantize_fp8(x, groups, rows if groups == 1 else rows + -rows % 4)
        if edges is not None:
            return torch._scaled_grouped_mm(
                codes, self._columns, scales[0], self._scales[:, 0], edges[1:], out_dtype=x.dtype
            )
        by_row = scales.view(rows, 1) if groups == 1 else scales.T
        y = torch._scaled_mm(codes, self._columns[0], by_row, self._scales[0], out_dtype=x.dtype)
        return y[:rows]


@dataclass(frozen=True)
class GroupedWeights:
    """Plain experts for torch's grouped product."""

    weights: Tensor  # [experts, outputs, inputs]

    def multiply(self, x: Tensor, edges: Tensor | None = None) -> Tensor:
        assert edges is not None
        return torch._grouped_mm(x, self.weights.mT, edges[1:])


def pack_weight(weight: QuantizedWeight, choices: KernelChoices) -> Weights:
    device = choices.gpu.device
    if (size := Int4Weight.group_size(weight)) and choices.use(Kernel.INT4):
        return Int4Weight(weight, size, device)
    if (kernel := Fp8Weights.kernel_for([weight], experts=False)) and choices.use(kernel):
        return Fp8Weights([weight], device)
    choices.use(Kernel.PACKED)
    return StackedWeights.packed([weight], device, choices.dtype)


def pack_experts(weights: Sequence[Tensor | QuantizedWeight], choices: KernelChoices) -> Weights:
    device = choices.gpu.device
    few_enough = len(weights) <= MAX_GROUPED_EXPERTS
    quantized = [w for w in weights if isinstance(w, QuantizedWeight)]
    if len(quantized) < len(weights) or len({w.kind for w in quantized}) > 1:
        stacked = torch.stack(widen(weights)).to(device, choices.dtype).contiguous()
        aligned = all(side % 8 == 0 for side in stacked.shape[1:])
        if aligned and few_enough and choices.use(Kernel.GROUPED):
            return GroupedWeights(stacked)
        choices.use(Kernel.EXPERTS)
        return StackedWeights.plain(stacked)
    kernel = Fp8Weights.kernel_for(quantized, experts=True)
    if kernel and few_enough and choices.use(kernel):
        return Fp8Weights(quantized, device)
    choices.use(Kernel.EXPERTS)
    return StackedWeights.packed(quantized, device, choices.dtype)
