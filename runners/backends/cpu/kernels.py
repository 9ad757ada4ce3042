"""The native kernels, called through their C interface."""

import ctypes
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triptych.runners.backends import interface
from triptych.runners.backends.cpu import ops, packing
from triptych.runners.backends.cpu.library import l2_bytes, open_library
from triptych.runners.backends.interface import Activation, GatedDeltaRule, Norm, Projection, Scale
from triptych.runners.backends.memory import Arena, lazy_zeros
from triptych.runners.backends.paged_batch import PagedBatch
from triptych.runners.backends.paged_kv import padded_dim
from triptych.runners.backends.split_linear import SplitLinear
from triptych.runners.interface.precision import FLOAT32_STATE, Precision
from triptych.runners.loading.quantized_weight import QuantizedWeight

LARGE_BUFFER = 1 << 18  # Huge pages pay for a buffer of this many values or more.


@dataclass(frozen=True)
class PackedProjection:
    """A projection whose weight is in the panels that csrc/panels.h describes."""

    format: packing.Format
    panels: Tensor
    bias: Tensor | None
    norm: Norm | None
    activation: Activation
    inputs: int
    outputs: int
    lora_index: int  # The projection's place in NativeLora.by_projection.
    quantized: packing.QuantizedPanels | None

    def op(self, **buffers: object) -> ops.Linear:
        if quantized := self.quantized:
            buffers |= {
                "quant_format": quantized.kind,
                "group_count": quantized.tables.shape[1],
                "tables": quantized.tables.data_ptr(),
                "groups": quantized.groups.data_ptr(),
                "units": None if quantized.units is None else quantized.units.data_ptr(),
                "order": None if quantized.order is None else quantized.order.data_ptr(),
            }
        return ops.Linear(
            weight=self.panels.data_ptr(),
            bias=None if self.bias is None else self.bias.data_ptr(),
            inputs=self.inputs,
            outputs=self.outputs,
            format=self.format,
            activation=self.activation,
            lora_index=self.lora_index,
            epsilon=self.norm.epsilon if self.norm else 0,
            **buffers,
        )


@dataclass(frozen=True)
class NativeLora:
    """A LoRA adapter in the native kernels' layout."""

    by_projection: Any  # An array of LowRank, which points into the matrices.
    matrices: list[Tensor]


class NativeKernels(interface.Kernels):
    """Implements Kernels with one variant of the C++ library, and a pool of threads."""

    def __init__(
        self, name: str, path: Path, threads: int, precision: str, for_tower: bool = False
    ) -> None:
        self.name = name
        self.threads = threads
        self._precision = precision
        self.library = open_library(path)
        self.pool = self.library.tp_pool_new(threads, l2_bytes())
        # The pool is not freed at exit, when another thread may still be inside the library.
        weakref.finalize(self, self.library.tp_pool_free, self.pool).atexit = False
        self.completed_ops = ctypes.c_int64()
        # Converting keys and values pays where each meets many queries, and so not in decoding.
        self.attends_in_int16 = for_tower and self._wide_format() is packing.Format.INT16
        keeps_floats = precision in FLOAT32_STATE or self.attends_in_int16
        self.kv_dtype = torch.float32 if keeps_floats else torch.bfloat16
        self._arena = Arena()
        self._lanes = self.library.tp_lanes()
        self._lora_targets: list[tuple[Sequence[interface.ModuleSlice], bool]] = []

    def buffer(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        zeros = lazy_zeros if math.prod(shape) >= LARGE_BUFFER else torch.zeros
        return zeros(*shape, dtype=dtype or self.dtype)

    def pack(self, projection: Projection) -> PackedProjection:
        lanes = self._lanes
        gated = projection.activation.is_gated
        weight = projection.weight
        quantized = None
        if isinstance(weight, QuantizedWeight):
            format_ = self._wide_format()
            quantized = packing.pack_quantized(weight, format_, lanes, gated).stored_in(self._arena)
            panels = quantized.codes
        else:
            panels = packing.to_panels(weight, lanes, gated)
            format_, panels = self._encode(panels, projection.least_bits)
            panels = self._arena.store(panels)
        bias = projection.bias
        if bias is not None:
            bias = packing.to_panels(bias.float()[:, None], lanes, gated).flatten().clone()
        rows, inputs = projection.weight.shape
        self._lora_targets.append((projection.parts, gated))
        return PackedProjection(
            format_,
            panels,
            bias,
            projection.norm,
            projection.activation,
            inputs,
            outputs=rows // 2 if gated else rows,
            lora_index=len(self._lora_targets) - 1,
            quantized=quantized,
        )

    def _encode(self, panels: Tensor, least_bits: int) -> tuple[packing.Format, Tensor]:
        if self._precision in (Precision.INT8, Precision.INT4) and least_bits <= 8:
            four_bits = self._precision == Precision.INT4 and least_bits <= 4
            format_ = packing.Format.INT4 if four_bits else packing.Format.INT8
            return packing.pack_integers(panels, format_, self.library, self.pool, self.threads)
        format_ = self._wide_format()
        if format_ is packing.Format.INT16:
            return packing.pack_integers(panels, format_, self.library, self.pool, self.threads)
        if self._precision != Precision.BFLOAT16:
            return packing.pack_float32(panels)
        if format_ is packing.Format.BFLOAT16:
            return packing.pack_bfloat16(panels)
        return packing.pack_float32(panels.bfloat16())

    def _wide_format(self) -> packing.Format:
        """The fastest format of 16 bits or more that the processor and the precision allow."""
        if self._precision in (Precision.FLOAT32, Precision.FLOAT16):
            return packing.Format.FLOAT32
        if self.library.tp_int16_pays():
            return packing.Format.INT16
        if self._precision != Precision.INT16 and self.library.tp_bfloat16_pays():
            return packing.Format.BFLOAT16
        return packing.Format.FLOAT32

    def pack_experts(
        self, experts: Sequence[tuple[Projection, Projection]]
    ) -> list[PackedProjection]:
        return [self.pack(half) for expert in experts for half in expert]

    def lora_bytes(self, ranks: Mapping[str, int]) -> int:
        return 4 * sum(interface.fused_lora_size(parts, ranks) for parts, _ in self._lora_targets)

    def load_lora(self, adapter: interface.LoraWeights) -> NativeLora:
        lora = NativeLora((ops.LowRank * len(self._lora_targets))(), [])
        for index, (parts, gated) in enumerate(self._lora_targets):
            if change := interface.fuse_lora(parts, adapter):
                down = change[0].contiguous()
                up = packing.to_panels(change[1], self._lanes, gated).permute(0, 3, 1, 2)
                up = up.contiguous()
                lora.matrices.extend([down, up])
                lora.by_projection[index] = ops.LowRank(down.data_ptr(), up.data_ptr(), len(down))
        return lora

    def program(self) -> "NativeProgram":
        return NativeProgram(self)

    def sample(self, rows: Sequence[tuple[float, ...]], vocabulary: int) -> list[int]:
        """Samples a token for each ops.SAMPLING_ROW, on all threads."""
        array = np.array(rows, ops.SAMPLING_ROW)
        self.library.tp_sample(array.ctypes.data, len(array), vocabulary, self.pool)
        return list(array["token"].tolist())

    def progress(self) -> int:
        return self.completed_ops.value


class NativeProgram:
    """Records operations in the C++ library, which runs them without returning to Python."""

    def __init__(self, kernels: NativeKernels) -> None:
        self._kernels = kernels
        self._library = kernels.library
        self._handle = self._library.tp_program_new()
        weakref.finalize(self, self._library.tp_program_free, self._handle).atexit = False
        self._referenced: list[object] = []  # The library holds bare pointers into these.
        self._max_rows = 1 << 30
        self._length = 0
        # Each call back into Python, with the number of operations that come before it.
        self._calls: list[tuple[int, Callable[[int], object]]] = []

    def linear(
        self,
        x: Tensor,
        weight: PackedProjection | SplitLinear,
        out: Tensor,
        add: Tensor | None = None,
    ) -> None:
        if isinstance(weight, SplitLinear):
            return weight.record(self, x, out, add)
        op = weight.op(
            x=self._rows(x, weight.inputs),
            add=self._rows(add, weight.outputs),
            out=self._rows(out, weight.outputs),
            **self._norm(weight.norm, weight.inputs),
        )
        self._add(op, weight)

    def concat(self, parts: Sequence[Tensor], out: Tensor) -> None:
        arrays = [part.numpy() for part in parts]  # torch would start threads.
        target = out.numpy()
        self.call(lambda rows: np.concatenate([a[:rows] for a in arrays], 1, out=target[:rows]))

    def discard(self, buffer: Tensor) -> None:
        self._library.tp_discard(self._handle, buffer.data_ptr())

    def attention(self, qkv: Tensor, attention: interface.Attention, out: Tensor | None) -> None:
        heads = attention.heads
        batch = attention.batch
        rotation = attention.rotation
        query_norm = attention.query_norm
        key_norm = attention.key_norm
        arrays = ("positions", "table_starts", "visible", "skipped", "block_tables")
        op = ops.Attention(
            qkv=self._rows(qkv, attention.width),
            out=self._rows(out, heads.queries * heads.dim),
            pages=attention.pages.data_ptr(),
            rotation=self._rows(rotation),
            query_gain=query_norm and self._floats(query_norm.gain, heads.dim),
            key_gain=key_norm and self._floats(key_norm.gain, heads.dim),
            value_gain=attention.value_norm and self._floats(attention.value_norm.gain, heads.dim),
            sinks=self._floats(attention.sinks, heads.queries),
            softcap=attention.softcap,
            block_stride=attention.pages.stride(0),
            head_stride=attention.pages.stride(1),
            heads=heads.queries,
            kv_heads=heads.kv,
            head_dim=heads.dim,
            padded_dim=padded_dim(heads.dim),
            rotary_dim=0 if rotation is None else min(heads.dim, rotation.shape[1]),
            stores=attention.stores,
            format=self._attention_format(attention.pages.dtype),
            epsilon=norm.epsilon if (norm := query_norm or key_norm) else 0,
            **{name: getattr(batch, name).ctypes.data for name in arrays},
        )
        self._add(op, attention)

    def _attention_format(self, kv_dtype: torch.dtype) -> packing.Format:
        if kv_dtype == torch.float32:
            in_int16 = self._kernels.attends_in_int16
            return packing.Format.INT16 if in_int16 else packing.Format.FLOAT32
        if kv_dtype != torch.bfloat16:
            raise ValueError(f"KV must be float32 or bfloat16, not {kv_dtype}")
        pays = self._library.tp_bfloat16_pays()
        return packing.Format.BFLOAT16 if pays else packing.Format.WIDENED_BFLOAT16

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        width = x.shape[1]
        buffers = {"x": self._rows(x), "out": self._rows(out, width), **self._norm(norm, width)}
        self._add(ops.Normalize(width=width, epsilon=norm.epsilon, **buffers))

    def scale(self, x: Tensor, scale: Scale, out: Tensor, add: Tensor | None = None) -> None:
        width = x.shape[1]
        gate_width = 1 if scale.gate is None or scale.gate.shape[1] == 1 else width
        op = ops.Scale(
            x=self._rows(x),
            gate=self._rows(scale.gate, gate_width),
            add=self._rows(add, width),
            out=self._rows(out, width),
            width=width,
            gate_width=gate_width,
            sigmoid=scale.sigmoid,
            factor=scale.factor,
            softcap=scale.softcap,
        )
        self._add(op)

    def fused_moe(self, x: Tensor, logits: Tensor, moe: interface.FusedMoe, out: Tensor) -> None:
        packed: list[PackedProjection] = moe.experts
        halves = (ops.Linear * len(packed))(*(half.op() for half in packed))
        op = ops.FusedMoe(
            x=self._rows(x, packed[0].inputs),
            logits=self._rows(logits, len(packed) // 2),
            halves=ctypes.addressof(halves),
            out=self._rows(out, packed[0].inputs),
            scales=self._floats(moe.scales, len(packed) // 2),
            experts=len(packed) // 2,
            top_k=min(moe.top_k, len(packed) // 2),
            renormalize=moe.renormalize,
        )
        self._add(op, halves, packed)

    def delta(
        self, x: Tensor, delta: GatedDeltaRule, batch: PagedBatch, states: Tensor, out: Tensor
    ) -> None:
        self._floats(states[0], sum(delta.slot_widths))
        channels = 2 * delta.key_heads * delta.key_dim + delta.heads * delta.value_dim
        op = ops.Delta(
            x=self._rows(x, sum(delta.widths)),
            out=self._rows(out, delta.heads * delta.value_dim),
            states=states.data_ptr(),
            slots=batch.slots.ctypes.data,
            filter=self._floats(delta.filter, channels),
            rates=self._floats(delta.rates, delta.heads),
            step_bias=self._floats(delta.step_bias, delta.heads),
            gain=self._floats(delta.norm.gain, delta.value_dim),
            slot_stride=states.stride(0),
            key_heads=delta.key_heads,
            heads=delta.heads,
            key_dim=delta.key_dim,
            value_dim=delta.value_dim,
            taps=len(delta.filter),
            epsilon=delta.norm.epsilon,
        )
        self._add(op, batch)

    def call(self, step: Callable[[int], object]) -> None:
        self._calls.append((self._length, step))

    def run(self, rows: int, lora_spans: interface.LoraSpans = ()) -> None:
        if not 0 < rows <= self._max_rows:
            raise ValueError(f"cannot run {rows} rows in buffers of {self._max_rows}")
        adapters = None
        if lora_spans:
            by_row = np.zeros(rows, np.uint64)
            for span, adapter in lora_spans:
                by_row[span] = ctypes.addressof(adapter.by_projection)
            adapters = by_row.ctypes.data
        first = 0
        pool = self._kernels.pool
        counter = ctypes.addressof(self._kernels.completed_ops)
        for end, step in self._calls:
            self._library.tp_run(self._handle, first, end, pool, rows, adapters, counter)
            step(rows)
            first = end
        self._library.tp_run(self._handle, first, self._length, pool, rows, adapters, counter)

    def _add(self, op: ctypes.Structure, *referenced: object) -> None:
        add = getattr(self._library, f"tp_add_{type(op).__name__.lower()}")
        add(ctypes.c_void_p(self._handle), ctypes.byref(op))
        self._referenced += referenced
        self._length += 1

    def _norm(self, norm: Norm | None, width: int) -> dict[str, int | None]:
        if norm is None:
            return {}
        return {"gain": self._floats(norm.gain, width), "shift": self._floats(norm.shift, width)}

    def _rows(self, buffer: Tensor | None, width: int | None = None) -> int | None:
        if buffer is not None:
            self._max_rows = min(self._max_rows, len(buffer))
        return self._floats(buffer, width)

    def _floats(self, tensor: Tensor | None, width: int | None = None) -> int | None:
        """Returns a tensor's address. The library checks nothing, so shapes are checked here."""
        if tensor is None:
            return None
        if tensor.dtype != torch.float32 or not tensor.is_contiguous():
            raise ValueError("a kernel's buffer must be contiguous float32")
        if width not in (None, tensor.shape[-1]):
            raise ValueError(f"expected a width of {width}, not {tensor.shape[-1]}")
        self._referenced.append(tensor)
        return tensor.data_ptr()
