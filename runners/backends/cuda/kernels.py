"""The operations on a GPU, and the CUDA graphs that replay them."""

import bisect
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.backends import interface
from triptych.runners.backends.cuda import launches
from triptych.runners.backends.cuda.attention import AttentionPlan, rope_and_cache_kv
from triptych.runners.backends.cuda.choices import Kernel, KernelChoices
from triptych.runners.backends.cuda.delta import DeltaPlan
from triptych.runners.backends.cuda.device import Gpu
from triptych.runners.backends.cuda.device_batch import DeviceBatch
from triptych.runners.backends.cuda.lora import GpuAdapter, LoraBatch
from triptych.runners.backends.cuda.weights import Weights, pack_experts, pack_weight
from triptych.runners.backends.interface import GatedDeltaRule, Norm, Projection
from triptych.runners.backends.paged_batch import PagedBatch
from triptych.runners.backends.paged_kv import KvLayout
from triptych.runners.backends.split_linear import SplitLinear
from triptych.runners.backends.torch import eager
from triptych.runners.loading.quantized_weight import QuantizedWeight

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MAX_BATCH_PATCHES = 16_384
LOADING_THREADS = 8  # Not bound to the number of cores, since they often wait for storage.


@dataclass(frozen=True)
class GpuProjection(eager.EagerProjection):
    """A packed projection. A quantised weight is in `quantized`, and `source` then has none."""

    quantized: Weights | None = None


class GpuKernels(eager.EagerKernels):
    """Implements Kernels on one GPU. `self_check.checked_kernels` opens one that tests itself."""

    name = "triton"
    kv_layout = KvLayout.HND
    reads_picked_batches = False  # The device reads a copy, which must watch the block tables.

    def __init__(self, gpu: Gpu, precision: str) -> None:
        super().__init__(threads=1)
        self.gpu = gpu
        self.device = gpu.device
        self.dtype = DTYPES[precision]
        self.kv_dtype = self.dtype
        self.choices = KernelChoices(gpu, self.dtype)

    def buffer(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def upload(self, tensor: Tensor) -> Tensor:
        pinned = self.gpu.pinned(*tensor.shape, dtype=tensor.dtype).copy_(tensor)
        return pinned.to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Starts a copy to pinned memory, which is complete only after a later event."""
        return self.gpu.pinned(*tensor.shape, dtype=tensor.dtype).copy_(tensor, non_blocking=True)

    def loading(self) -> AbstractContextManager[object]:
        """The host unpacks and fuses weights, and reads the mapped files by copying from them.
        Ray leaves torch one thread for that, and so one read at a time."""
        return eager.torch_threads(LOADING_THREADS)

    def pack(self, projection: Projection) -> GpuProjection:
        self.choices.use(Kernel.LINEAR)
        self.choices.use(Kernel.LORA)  # An adapter may come at any time.
        weight = projection.weight
        quantized = None
        if isinstance(weight, QuantizedWeight):
            quantized = pack_weight(weight, self.choices)
            projection = replace(projection, weight=torch.empty(weight.shape[0], 0))
        packed = super().pack(projection)
        return GpuProjection(packed.source, packed.lora_index, quantized)

    def pack_experts(self, experts: Sequence[tuple[Projection, Projection]]) -> object:
        halves = ([expert[half].weight for expert in experts] for half in (0, 1))
        return *(pack_experts(half, self.choices) for half in halves), experts[0][0].activation

    def load_lora(self, adapter: interface.LoraWeights) -> GpuAdapter:
        return GpuAdapter(adapter, super().load_lora(adapter), len(self._lora_targets), self.device)

    def program(self) -> "GpuProgram":
        return GpuProgram(self)


def _linear(
    lora: LoraBatch, x: Tensor, packed: GpuProjection, out: Tensor, add: Tensor | None, rows: int
) -> None:
    source = packed.source
    x = x[:rows]
    target = out[:rows]
    weight = source.weight
    activation = source.activation
    assert isinstance(weight, Tensor)
    if source.norm:
        x = launches.normalize(x, source.norm, torch.empty_like(x))
    if (add is None or source.bias is None) and not (activation or packed.quantized):
        if (term := source.bias if add is None else add[:rows]) is None:
            torch.mm(x, weight.T, out=target)
        elif add is out:
            target.addmm_(x, weight.T)
        else:
            torch.addmm(term, x, weight.T, out=target)
        return lora.apply(x, target, packed.lora_index)
    if packed.quantized:
        y = packed.quantized.multiply(x)
        y = y if source.bias is None else y.add_(source.bias)
    else:
        y = functional.linear(x, weight, source.bias)
    lora.apply(x, y, packed.lora_index)
    if activation:
        y = launches.activate(y, activation, target if add is None else None)
    if add is not None:
        torch.add(y, add[:rows], out=target)
    elif y is not target:
        target.copy_(y)


class GpuProgram(eager.EagerProgram):
    """A Program that never waits for the device, and decodes by replaying CUDA graphs.

    A graph is for a number of rows and a variant: the bound on the adapters' ranks, and which
    layers use FlashInfer. One that `capture` has not made is captured by the first step to need it.

    No recorded step may refer to the program. A dropped program's buffers would otherwise stay on
    the device until Python's cycle collector ran.
    """

    _kernels: GpuKernels

    def __init__(self, kernels: GpuKernels) -> None:
        super().__init__(kernels)
        self._has_python_calls = self._has_all_reduce = False
        self._device_batches: dict[PagedBatch, DeviceBatch] = {}
        self._attention_plans: dict[Hashable, AttentionPlan] = {}
        self._delta_plans: dict[PagedBatch, DeltaPlan] = {}
        self._lora = LoraBatch(kernels)
        self._graphs: dict[Hashable, Callable[[], None]] = {}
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
        self._lora.max_rows = max(self._lora.max_rows, len(out))
        self._record(partial(_linear, self._lora, x, weight, out, add))

    def attention(self, qkv: Tensor, attention: interface.Attention, out: Tensor | None) -> None:
        batch = self._device_batch(attention.batch)
        kernels = self._kernels
        self._record(lambda rows: rope_and_cache_kv(qkv[:rows], attention, batch))
        if out is None:
            return
        key = attention.batch, attention.heads, attention.softcap, attention.sinks is None
        if not (plan := self._attention_plans.get(key)):
            plan = AttentionPlan(attention, batch, kernels, kernels.choices)
            self._attention_plans[key] = plan
            self._record(plan.begin)
        self._record(lambda rows: plan.attend(qkv[:rows], attention, out[:rows]))

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._record(lambda rows: launches.normalize(x[:rows], norm, out))

    def fused_moe(self, x: Tensor, logits: Tensor, moe: interface.FusedMoe, out: Tensor) -> None:
        up, down, activation = moe.experts
        expert_ids = torch.arange(logits.shape[1] + 1, device=logits.device)

        def mix(rows: int) -> None:
            weights, experts = eager.route_topk(logits[:rows], moe)
            ranked, order = experts.flatten().sort(stable=True)
            edges = torch.searchsorted(ranked, expert_ids, out_int32=True)
            inner = up.multiply(x.index_select(0, order // moe.top_k), edges)
            results = down.multiply(launches.activate(inner, activation), edges)
            in_order = torch.empty_like(results).index_copy_(0, order, results)
            out[:rows] += (in_order.view(rows, moe.top_k, -1) * weights[..., None]).sum(1)

        self._record(mix)

    def delta(
        self, x: Tensor, delta: GatedDeltaRule, batch: PagedBatch, states: Tensor, out: Tensor
    ) -> None:
        if not (plan := self._delta_plans.get(batch)):
            device_batch = self._device_batch(batch)
            kernels = self._kernels
            plan = DeltaPlan(delta, batch, device_batch, kernels, kernels.choices)
            self._delta_plans[batch] = plan
        self._record(lambda _: plan.advance(x, delta, states, out))

    def call(self, step: Callable[[int], object]) -> None:
        if not isinstance(step, interface.AllReduce):
            self._has_python_calls = True  # A replay would skip this call.
        elif not self._has_all_reduce:
            # All ranks must pad alike, and capture in the same step. They do, with no word from the
            # leader, if the sizes follow from the buffer and each is captured when first needed.
            most = len(step.buffer)
            self._has_all_reduce = True
            sizes = [1, 2, 4, *range(8, 64, 8), *range(64, most, 32)]
            self._sizes = [*(size for size in sizes if size < most), most]
        self._record(step)

    def _device_batch(self, batch: PagedBatch) -> DeviceBatch:
        if batch not in self._device_batches:
            self._device_batches[batch] = DeviceBatch(batch, self._kernels)
        return self._device_batches[batch]

    def capture(self, sizes: Sequence[int]) -> None:
        """Records a graph for decoding each of these numbers of rows, on padding alone."""
        if self._has_python_calls or self._has_all_reduce:
            return
        self._sizes = sorted(sizes)
        for size in reversed(self._sizes):  # Smaller graphs reuse the largest's memory.
            self._run(0, size, ())

    def run(self, rows: int, lora_spans: interface.LoraSpans = ()) -> None:
        place = bisect.bisect_left(self._sizes, rows)
        decodes = all(len(batch.sequences) == rows for batch in self._device_batches)
        has_graph = decodes and place < len(self._sizes) and not self._has_python_calls
        self._run(rows, self._sizes[place] if has_graph else 0, lora_spans)

    def _run(self, rows: int, graph_size: int, lora_spans: interface.LoraSpans) -> None:
        # Triton launches on the calling thread's device.
        with torch.cuda.device(self._kernels.device if self._kernels.device.type == "cuda" else -1):
            for device_batch in self._device_batches.values():
                device_batch.upload(rows, graph_size or rows)
            for delta_plan in self._delta_plans.values():
                delta_plan.prepare(rows)
            variant = [plan.prepare(rows, graph_size) for plan in self._attention_plans.values()]
            key = graph_size, self._lora.prepare(lora_spans), *variant
            if not graph_size:
                super().run(rows)
            elif replay := self._graphs.get(key):
                replay()
                self._kernels.completed_ops += 1
            else:  # The run that comes before the capture is this step's.
                self._graphs[key] = self._kernels.gpu.capture(partial(super().run, graph_size))
