"""A tower's products through torch's oneDNN, which uses AMX where the processor has it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from triptych.runners.backends.cpu.library import ONEDNN
from triptych.runners.backends.interface import Projection
from triptych.runners.backends.torch.eager import EagerKernels, EagerProjection

# oneDNN picks the order of its sums by a product's shape. Every call therefore has this many rows,
# so that a row's result does not depend on its batch.
CALL_ROWS = 256


@dataclass(frozen=True)
class OneDnnProjection(EagerProjection):
    """A projection whose weight is in oneDNN's own layout. Its `source` has none."""

    reordered: Tensor

    def multiply(self, x: Tensor) -> Tensor:
        rows = pad(x.bfloat16().to(self.reordered.dtype), (0, 0, 0, -len(x) % CALL_ROWS))
        y = x.new_empty(len(rows), self.source.weight.shape[0])
        for part, out in zip(torch.split(rows, CALL_ROWS), torch.split(y, CALL_ROWS), strict=True):
            product = torch.ops.mkldnn._linear_pointwise(part, self.reordered, None, "none", [], "")
            out.copy_(product.bfloat16())
        return y[: len(x)] if self.source.bias is None else y[: len(x)].add_(self.source.bias)


class OneDnnKernels(EagerKernels):
    """Products and attention in bfloat16, and all else in float32.

    Where oneDNN has no bfloat16, the same calls take the rounded values as float32.
    """

    name = ONEDNN

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.kv_dtype = torch.bfloat16
        has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
        self._product_dtype = torch.bfloat16 if has_bfloat16 else torch.float32

    def pack(self, projection: Projection) -> EagerProjection:
        packed = super().pack(projection)
        if not isinstance(weight := packed.source.weight, Tensor):
            return packed
        rounded = weight.bfloat16().to(self._product_dtype).contiguous()
        reordered = torch.ops.mkldnn._reorder_linear_weight(rounded, CALL_ROWS)
        source = replace(packed.source, weight=torch.empty(len(weight), 0))
        return OneDnnProjection(source, packed.lora_index, reordered)
