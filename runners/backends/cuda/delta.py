"""A gated delta layer on a GPU: long runs of rows in chunks, and the others a token at a time."""

import torch
import triton
from torch import Tensor

from triptych.runners.backends.cuda import chunked_delta
from triptych.runners.backends.cuda.choices import Kernel, KernelChoices
from triptych.runners.backends.cuda.device_batch import DeviceBatch
from triptych.runners.backends.cuda.launches import block_size
from triptych.runners.backends.cuda.triton_kernels import delta as triton_kernels
from triptych.runners.backends.interface import GatedDeltaRule, Kernels
from triptych.runners.backends.paged_batch import PagedBatch

# The chunked form takes dozens of launches for each sequence, and the other two for all of them.
MIN_CHUNKED_ROWS = 256


class DeltaPlan:
    """Which form takes each sequence of a step. A model's delta layers share one."""

    def __init__(
        self,
        op: GatedDeltaRule,
        host: PagedBatch,
        batch: DeviceBatch,
        kernels: Kernels,
        choices: KernelChoices,
    ) -> None:
        self._host = host
        self._batch = batch
        self._kernels = kernels
        shape = op.key_heads, op.heads, op.key_dim, op.value_dim
        choices.use(Kernel.RECURRENT_DELTA, shape)
        self._rule: chunked_delta.DeltaRule | None = None
        if choices.use(Kernel.FLA, shape):
            self._rule = chunked_delta.fla_rule(kernels.dtype)
        elif choices.use(Kernel.CHUNKED_DELTA, shape):
            self._rule = chunked_delta.torch_rule
        self._chunked: list[slice] = []

    def prepare(self, rows: int) -> None:
        """Follows the batch's upload."""
        self._chunked = []
        self._runs = self._batch.runs[: 2 * self._batch.run_count]
        if self._rule and not self._batch.decode_only:
            spans = [span for span, _ in self._host.sequences if span.stop <= rows]
            self._chunked = [span for span in spans if span.stop - span.start >= MIN_CHUNKED_ROWS]
            runs = [(s.start, s.stop - s.start) for s in spans if s not in self._chunked]
            if self._chunked:
                self._runs = self._kernels.upload(torch.tensor(runs, dtype=torch.int32).flatten())

    def advance(self, x: Tensor, op: GatedDeltaRule, states: Tensor, out: Tensor) -> None:
        for span in self._chunked:
            assert self._rule
            slot = states[int(self._host.slots[span.start])]
            chunked_delta.prefill(x[span], op, slot, out[span], self._rule)
        if not (count := len(self._runs) // 2):
            return
        taps, channels = op.filter.shape
        width = x.shape[1]
        slots = self._batch.slots
        triton_kernels.causal_conv1d[count, triton.cdiv(channels, 128)](
            x, states, self._runs, slots, op.filter, states.stride(0),
            width, channels, taps, 128, triton.next_power_of_2(taps),
        )  # fmt: skip
        triton_kernels.gated_delta_rule[count, op.heads](
            x, out, states, self._runs, slots, op.rates, op.step_bias, op.norm.gain,
            op.norm.epsilon, states.stride(0), width, op.slot_widths[0], op.key_heads, op.heads,
            op.key_dim, op.value_dim, block_size(op.key_dim), block_size(op.value_dim), num_warps=8,
        )  # fmt: skip
