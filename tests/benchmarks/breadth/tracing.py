"""Counts and times the operations that a model gives to the kernels."""

import contextlib
import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import flop_counter

from triptych.runners.backends.split_linear import SplitLinear
from triptych.runners.loading.quantized_weight import QuantizedWeight

OUTSIDE = "outside the kernels"
SCALE_BYTES = 2  # The least that a checkpoint spends on a group's scale.


class Matrix(NamedTuple):
    outputs: int
    inputs: int
    size: int  # In bytes, as the checkpoint has it.
    modules: tuple = ()

    @classmethod
    def of(cls, projection):
        weight = projection.weight
        if isinstance(weight, QuantizedWeight):
            size = weight.codes.nbytes + weight.scales.numel() * SCALE_BYTES
        else:
            size = weight.nbytes
        return cls(*weight.shape, size, tuple(part.module for part in projection.parts))

    @property
    def flops(self):
        """For one row."""
        return 2 * self.outputs * self.inputs


class Operation(NamedTuple):
    """A call that a model has made to a Program."""

    method: str
    arguments: tuple
    options: dict
    in_float32: bool  # If not, its products are in the kernels' precision.


def _sdpa_flops(query, key, value, *_, **__):
    return flop_counter.sdpa_flop_count(query, key, value)


class Tracer:
    """Attaches itself to kernels that have packed nothing yet.

    The work of an operation is its multiply-adds, and the bytes of weights, KV and recurrent state
    that it must read. Norms, activations and the softmax count as free.
    """

    def __init__(self, precision):
        self.observe = None  # While tracing, it takes an operation, its rows and its seconds.
        self._matrices = {}  # By the id of a packed weight, or of packed experts.
        self._adapter = {}
        self._precision = precision

    def attach(self, kernels):
        pack = kernels.pack
        pack_experts = kernels.pack_experts
        load_lora = kernels.load_lora

        def traced_pack(projection):
            packed = pack(projection)
            matrix = Matrix.of(projection)
            # The kernels may find that a float32 checkpoint's values fit a narrower type.
            self._matrices[id(packed)] = matrix._replace(
                size=min(matrix.size, packed.panels.nbytes)
            )
            return packed

        def traced_pack_experts(experts):
            packed = pack_experts(experts)
            self._matrices[id(packed)] = [Matrix.of(half) for half in experts[0]]
            return packed

        def traced_load_lora(adapter):
            self._adapter = adapter
            return load_lora(adapter)

        kernels.pack = traced_pack
        kernels.pack_experts = traced_pack_experts
        kernels.load_lora = traced_load_lora
        kernels.program = partial(TracedProgram, self, kernels.program, kernels.attends_in_int16)
        return kernels

    def count(self, work):
        """Runs `work`, and returns the FLOPs, bytes and type of each kind of operation in it."""
        totals = {}

        def add(operation, rows, _):
            name, flops, size = self._describe(operation, rows)
            precision = "float32" if operation.in_float32 else self._precision
            total = totals.setdefault(name, {"flops": 0, "bytes": 0, "precision": precision})
            total["flops"] += int(flops)
            total["bytes"] += int(size)

        sdpa = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        in_torch = flop_counter.FlopCounterMode(display=False, custom_mapping={sdpa: _sdpa_flops})
        with self._observing(add), in_torch:
            work()
        totals[OUTSIDE] = {"flops": in_torch.get_total_flops(), "bytes": 0, "precision": "float32"}
        return totals

    def profile(self, work):
        """Runs `work`, and returns the seconds of each kind of operation in it."""
        timed = []
        with self._observing(lambda *observation: timed.append(observation)):
            started = time.perf_counter()
            work()
            whole = time.perf_counter() - started
        totals = defaultdict(float)
        for operation, rows, seconds in timed:
            totals[self._describe(operation, rows)[0]] += seconds
        return {**totals, OUTSIDE: whole - sum(totals.values())}

    @contextlib.contextmanager
    def _observing(self, observe):
        self.observe = observe
        try:
            yield
        finally:
            self.observe = None

    def _describe(self, operation, rows):
        """Returns an operation's name, FLOPs and bytes."""
        method = operation.method
        describers = {
            "linear": self._linear,
            "attention": _attention,
            "fused_moe": self._fused_moe,
            "delta": _delta,
        }
        if method not in describers:
            return f"{method}, {rows} rows", 0, 0
        shape, flops, size = describers[method](rows, *operation.arguments)
        return f"{method} {shape}, {rows} rows", flops, size

    def _linear(self, rows, x, weight, *_):
        parts = weight.parts if isinstance(weight, SplitLinear) else [weight]
        matrices = [self._matrices[id(part)] for part in parts]
        modules = {module for matrix in matrices for module in matrix.modules}
        low_rank = [half for module in modules for half in self._adapter.get(module, ())]
        flops = sum(m.flops for m in matrices) + sum(2 * half.numel() for half in low_rank)
        size = sum(m.size for m in matrices) + sum(half.nbytes for half in low_rank)
        return f"{x.shape[1]} to {sum(m.outputs for m in matrices)}", rows * flops, size

    def _fused_moe(self, rows, x, logits, moe, *_):
        halves = self._matrices[id(moe.experts)]
        chosen = np.argsort(-logits.numpy()[:rows], axis=1)[:, : moe.top_k]
        flops = rows * moe.top_k * sum(half.flops for half in halves)
        size = len(np.unique(chosen)) * sum(half.size for half in halves)
        return f"{moe.top_k} of {logits.shape[1]}", flops, size


def _attention(rows, qkv, attention, *_):
    heads = attention.heads
    batch = attention.batch
    visible = batch.visible[:rows].astype(np.int64)
    skipped = batch.skipped[:rows]
    tables = batch.table_starts[:rows]
    by_sequence = (tables == table for table in np.unique(tables))
    keys = sum(visible[own].max() - skipped[own].min() for own in by_sequence)
    flops = 4 * (visible - skipped).sum() * heads.queries * heads.dim
    size = 2 * keys * heads.kv * heads.dim * attention.pages.element_size() if heads.queries else 0
    return f"{heads.queries}/{heads.kv} x {heads.dim}", flops, size


def _delta(rows, x, delta, batch, *_):
    """A row reads its head's memory with a key, adds to it, and reads it with a query."""
    cells = delta.heads * delta.key_dim * delta.value_dim
    sequences = len(np.unique(batch.slots[:rows]))
    flops = rows * (6 * cells + 2 * delta.filter.numel())
    return f"{delta.heads} x {delta.key_dim} x {delta.value_dim}", flops, sequences * 4 * cells


class TracedProgram:
    """A Program that runs as usual, or while its tracer observes, one operation at a time."""

    def __init__(self, tracer, new_program, attends_in_int16):
        self._attends_in_int16 = attends_in_int16
        self._tracer = tracer
        self._new_program = new_program
        self._plain = new_program()
        self._stepwise = None
        self._operations = []
        self._started = 0.0

    def __getattr__(self, method):
        def record(*arguments, **options):
            getattr(self._plain, method)(*arguments, **options)
            in_float32 = method == "delta"
            if method == "attention" and not self._attends_in_int16:
                in_float32 = arguments[1].pages.dtype == torch.float32
            self._operations.append(Operation(method, arguments, options, in_float32))

        return record

    def run(self, rows, lora_spans=()):
        if not self._tracer.observe:
            return self._plain.run(rows, lora_spans)
        self._stepwise = self._stepwise or self._record_stepwise()
        return self._stepwise.run(rows, lora_spans)

    def _record_stepwise(self):
        program = self._new_program()
        for operation in self._operations:
            method, arguments, options, _ = operation
            # A call back into Python may run programs of its own, which are timed by themselves.
            is_timed = method not in ("call", "discard")
            if is_timed:
                program.call(self._start)
            getattr(program, method)(*arguments, **options)
            if is_timed:
                program.call(partial(self._finish, operation))
        return program

    def _start(self, rows):
        self._started = time.perf_counter()

    def _finish(self, operation, rows):
        self._tracer.observe(operation, rows, time.perf_counter() - self._started)
