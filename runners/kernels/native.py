"""The native kernels, called through their C interface."""

import ctypes
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triptych.runners.kernels import packing
from triptych.runners.kernels.interface import Activation, Attention, Norm, Projection
from triptych.runners.kernels.library import open_library
from triptych.runners.kernels.memory import Arena
from triptych.runners.kernels.paged import padded_dim
from triptych.runners.precision import Precision


def _fields(**names_by_type: str) -> list[tuple[str, Any]]:
    return [
        (name, getattr(ctypes, kind))
        for kind, names in names_by_type.items()
        for name in names.split()
    ]


class _LinearOp(ctypes.Structure):
    _fields_ = _fields(
        c_void_p="x weight bias gain shift add out",
        c_int32="inputs outputs format activation",
        c_float="epsilon",
    )


class _AttentionOp(ctypes.Structure):
    _fields_ = _fields(
        c_void_p="qkv out pages positions table_starts block_tables rotation query_gain key_gain",
        c_int64="block_stride head_stride",
        c_int32="heads kv_heads head_dim padded_dim causal",
        c_float="epsilon",
    )


@dataclass(frozen=True)
class PackedProjection:
    format: packing.Format
    panels: Tensor
    bias: Tensor | None
    norm: Norm | None
    activation: Activation
    inputs: int
    outputs: int


class NativeKernels:
    def __init__(self, name: str, path: Path, threads: int, precision: str) -> None:
        self.name, self.threads, self._precision = name, threads, precision
        self.library = open_library(path)
        self.pool = self.library.tp_pool_new(threads)
        # Not at exit, when another thread may still be inside the library.
        weakref.finalize(self, self.library.tp_pool_free, self.pool).atexit = False
        self._arena = Arena()

    def pack(self, projection: Projection) -> PackedProjection:
        lanes, gated = self.library.tp_lanes(), projection.activation is Activation.SWIGLU
        panels = packing.to_panels(projection.weight, lanes, gated)
        format_, panels = self._encode(panels, projection.sensitive)
        bias = projection.bias
        if bias is not None:
            bias = packing.to_panels(bias.float()[:, None], lanes, gated).flatten().clone()
        rows, inputs = projection.weight.shape
        return PackedProjection(
            format_,
            self._arena.keep(panels),
            bias,
            projection.norm,
            projection.activation,
            inputs,
            outputs=rows // 2 if gated else rows,
        )

    def _encode(self, panels: Tensor, sensitive: bool) -> tuple[packing.Format, Tensor]:
        if self._precision == Precision.INT8 and not sensitive:
            return packing.pack_int8(panels, self.library)
        if self._precision != Precision.BFLOAT16:
            return packing.pack_float32(panels)
        if self.library.tp_bfloat16_pays():
            return packing.pack_bfloat16(panels)
        return packing.pack_float32(panels.bfloat16())

    def program(self) -> "NativeProgram":
        return NativeProgram(self)


class NativeProgram:
    def __init__(self, kernels: NativeKernels) -> None:
        self._kernels, self._library = kernels, kernels.library
        self._handle = self._library.tp_program_new()
        weakref.finalize(self, self._library.tp_program_free, self._handle).atexit = False
        self._referenced: list[object] = []  # The library holds bare pointers into these.
        self._max_rows = 1 << 30

    def linear(
        self, x: Tensor, weight: PackedProjection, out: Tensor, add: Tensor | None = None
    ) -> None:
        norm = weight.norm
        op = _LinearOp(
            x=self._rows(x, weight.inputs),
            weight=weight.panels.data_ptr(),
            bias=self._floats(weight.bias),
            gain=norm and self._floats(norm.gain, weight.inputs),
            shift=norm and self._floats(norm.shift, weight.inputs),
            add=self._rows(add, weight.outputs),
            out=self._rows(out, weight.outputs),
            inputs=weight.inputs,
            outputs=weight.outputs,
            format=weight.format,
            activation=weight.activation,
            epsilon=norm.epsilon if norm else 0,
        )
        self._referenced.append(weight)
        self._library.tp_add_linear(self._handle, ctypes.byref(op))

    def attention(self, qkv: Tensor, attention: Attention, out: Tensor) -> None:
        heads, batch = attention.heads, attention.batch
        query_norm, key_norm = attention.query_norm, attention.key_norm
        op = _AttentionOp(
            qkv=self._rows(qkv, (heads.queries + 2 * heads.kv) * heads.dim),
            out=self._rows(out, heads.queries * heads.dim),
            pages=attention.pages.data_ptr(),
            positions=batch.positions.ctypes.data,
            table_starts=batch.table_starts.ctypes.data,
            block_tables=batch.block_tables.ctypes.data,
            rotation=self._rows(attention.rotation, heads.dim),
            query_gain=query_norm and self._floats(query_norm.gain, heads.dim),
            key_gain=key_norm and self._floats(key_norm.gain, heads.dim),
            block_stride=attention.pages.stride(0),
            head_stride=attention.pages.stride(1),
            heads=heads.queries,
            kv_heads=heads.kv,
            head_dim=heads.dim,
            padded_dim=padded_dim(heads.dim),
            causal=attention.causal,
            epsilon=query_norm.epsilon if query_norm else 0,
        )
        self._referenced.append(attention)
        self._library.tp_add_attention(self._handle, ctypes.byref(op))

    def run(self, rows: int) -> None:
        if not 0 < rows <= self._max_rows:
            raise ValueError(f"cannot run {rows} rows in buffers of {self._max_rows}")
        self._library.tp_run(self._handle, self._kernels.pool, rows)

    def _rows(self, buffer: Tensor | None, width: int) -> int | None:
        if buffer is not None:
            self._max_rows = min(self._max_rows, len(buffer))
        return self._floats(buffer, width)

    def _floats(self, tensor: Tensor | None, width: int | None = None) -> int | None:
        """The library checks nothing, so every shape is checked here."""
        if tensor is None:
            return None
        if tensor.dtype != torch.float32 or not tensor.is_contiguous():
            raise ValueError("a kernel's buffer must be contiguous float32")
        if width not in (None, tensor.shape[-1]):
            raise ValueError(f"expected a width of {width}, not {tensor.shape[-1]}")
        self._referenced.append(tensor)
        return tensor.data_ptr()
