"""The operations on a GPU: cuBLAS for plain products, and Triton for the rest."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.backends import interface
from triptych.runners.backends.cuda import launches
from triptych.runners.backends.cuda.device import Gpu
from triptych.runners.backends.cuda.device_batch import DeviceBatch
from triptych.runners.backends.interface import Activation, GatedDeltaRule, Norm, Projection
from triptych.runners.backends.paged_kv import PagedBatch
from triptych.runners.backends.split_linear import SplitLinear
from triptych.runners.backends.torch import eager
from triptych.runners.loading.quantized_weight import QuantizedWeight

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MAX_BATCH_PATCHES = 16_384


@dataclass(frozen=True)
class GpuProjection(eager.EagerProjection):
    """A packed projection. A quantised weight is in `stack`, and `source` then has none."""

    stack: launches.StackedWeights | None = None


class GpuKernels(eager.EagerKernels):
    """Implements Kernels on one GPU."""

    name = "triton"

    def __init__(self, gpu: Gpu, precision: str) -> None:
        super().__init__(threads=1)
        self.gpu, self.device, self.dtype = gpu, gpu.device, DTYPES[precision]
        self.kv_dtype = self.dtype

    def buffer(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def upload(self, tensor: Tensor) -> Tensor:
        pinned = self.gpu.pinned(*tensor.shape, dtype=tensor.dtype).copy_(tensor)
        return pinned.to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Starts a copy to pinned memory, which is complete only after a later event."""
        return self.gpu.pinned(*tensor.shape, dtype=tensor.dtype).copy_(tensor, non_blocking=True)

    def pack(self, projection: Projection) -> GpuProjection:
        weight, stack = projection.weight, None
        if isinstance(weight, QuantizedWeight):
            stack = launches.StackedWeights.of([weight], self.device, self.dtype)
            projection = replace(projection, weight=torch.empty(weight.shape[0], 0))
        packed = super().pack(projection)
        return GpuProjection(packed.source, packed.lora_index, stack)

    def pack_experts(self, experts: Sequence[tuple[Projection, Projection]]) -> object:
        halves = ([expert[half].weight for expert in experts] for half in (0, 1))
        stacks = [
            launches.StackedWeights.of(weights, self.device, self.dtype) for weights in halves
        ]
        return *stacks, experts[0][0].activation

    def program(self) -> "GpuProgram":
        return GpuProgram(self)


class GpuProgram(eager.EagerProgram):
    """A Program that never waits for the device, and decodes by replaying CUDA graphs."""

    _kernels: GpuKernels

    def __init__(self, kernels: GpuKernels) -> None:
        super().__init__(kernels)
        self._has_python_calls = False
        self._device_batches: dict[PagedBatch, DeviceBatch] = {}
        self._graphs: dict[int, Callable[[], None]] = {}
        self._sizes: list[int] = []

    def linear(
        self,
        x: Tensor,
        weight: eager.EagerProjection | SplitLinear,
        out: Tensor,
        add: Tensor | None = None,
    ) -> None:
        if isinstance(weight, SplitLinear):
            return weight.record(self, x, out, add)
        assert isinstance(weight, GpuProjection)
        self._record(partial(self._linear, x, weight, out, add))

    def _linear(
        self, x: Tensor, packed: GpuProjection, out: Tensor, add: Tensor | None, rows: int
    ) -> None:
        source, x, target = packed.source, x[:rows], out[:rows]
        weight, activation = source.weight, source.activation
        assert isinstance(weight, Tensor)
        if source.norm:
            x = launches.normalize(x, source.norm, torch.empty_like(x))
        one_addend = add is None or source.bias is None
        if one_addend and not (activation or packed.stack or self._lora_spans):
            if (term := source.bias if add is None else add[:rows]) is None:
                torch.mm(x, weight.T, out=target)
            elif add is out:
                target.addmm_(x, weight.T)
            else:
                torch.addmm(term, x, weight.T, out=target)
            return
        if packed.stack:
            y = launches.grouped_matmul(x, packed.stack)
            y = y if source.bias is None else y.add_(source.bias)
        else:
            y = functional.linear(x, weight, source.bias)
        eager.apply_lora(x, y, packed.lora_index, self._lora_spans)
        if activation is Activation.SWIGLU and add is None:
            launches.swiglu(y, target)
        elif add is None:
            target.copy_(eager.activate(y, activation))
        else:
            torch.add(eager.activate(y, activation), add[:rows], out=target)

    def attention(self, qkv: Tensor, attention: interface.Attention, out: Tensor | None) -> None:
        device_batch = self._device_batch(attention.batch)
        device_batch.tile_rows = launches.tile_rows(attention.heads)
        self._record(lambda rows: launches.attention(qkv[:rows], attention, device_batch, out))

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._record(lambda rows: launches.normalize(x[:rows], norm, out))

    def fused_moe(self, x: Tensor, logits: Tensor, moe: interface.FusedMoe, out: Tensor) -> None:
        up, down, activation = moe.experts
        expert_ids = torch.arange(logits.shape[1] + 1, device=logits.device)

        def mix(rows: int) -> None:
            weights, experts = eager.route_topk(logits[:rows], moe)
            ranked, order = experts.flatten().sort(stable=True)
            edges = torch.searchsorted(ranked, expert_ids)
            inner = launches.grouped_matmul(x.index_select(0, order // moe.top_k), up, edges)
            if activation is Activation.SWIGLU:
                inner = launches.swiglu(inner, inner.new_empty(len(inner), down.inputs))
            else:
                inner = eager.activate(inner, activation)
            results = launches.grouped_matmul(inner, down, edges)
            in_order = torch.empty_like(results).index_copy_(0, order, results)
            out[:rows] += (in_order.view(rows, moe.top_k, -1) * weights[..., None]).sum(1)

        self._record(mix)

    def delta(
        self, x: Tensor, delta: GatedDeltaRule, batch: PagedBatch, states: Tensor, out: Tensor
    ) -> None:
        device_batch = self._device_batch(batch)
        self._record(lambda _: launches.gated_delta_rule(x, delta, device_batch, states, out))

    def call(self, step: Callable[[int], object]) -> None:
        self._has_python_calls = True
        self._record(step)

    def _device_batch(self, batch: PagedBatch) -> DeviceBatch:
        if batch not in self._device_batches:
            self._device_batches[batch] = DeviceBatch(batch, self._kernels)
        return self._device_batches[batch]

    def capture(self, sizes: Sequence[int]) -> None:
        """Records a graph for decoding each of these numbers of rows, on padding alone."""
        if self._has_python_calls:  # A replay would skip those calls.
            return
        for size in sorted(sizes, reverse=True):  # Smaller graphs reuse the largest's memory.
            for device_batch in self._device_batches.values():
                device_batch.upload(0, size)
            self._graphs[size] = self._kernels.gpu.capture(partial(super().run, size))
        self._sizes = sorted(sizes)

    def run(self, rows: int, lora_spans: interface.LoraSpans = ()) -> None:
        place = bisect.bisect_left(self._sizes, rows)
        decodes = all(len(batch.sequences) == rows for batch in self._device_batches)
        size = self._sizes[place] if decodes and not lora_spans and place < len(self._sizes) else 0
        for device_batch in self._device_batches.values():
            device_batch.upload(rows, size or rows)
        # Triton launches on the calling thread's device.
        with torch.cuda.device(self._kernels.device if self._kernels.device.type == "cuda" else -1):
            if size:
                self._graphs[size]()
                self._kernels.completed_ops += 1
            else:
                super().run(rows, lora_spans)
