"""The host in place of a GPU. Triton's interpreter runs the kernels.

Every tensor is really on the CPU. One counts as host memory if it comes from `pinned` or
`torch.from_numpy`, or is made during a capture without naming a device. Any other counts as device
memory, so a plain `torch.zeros(3)` from before a capture is mistaken for it. A graph here keeps its
tensors alive, so it does not show the use of freed memory.
"""

import contextlib
import inspect
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support import gpu_libraries
from support.hardware import ON_GPU
from triptych.runners.backends.cuda import device

aten = torch.ops.aten
# Unlike plain "cpu", this makes `tensor.to(DEVICE)` copy, as a move to a GPU does.
DEVICE = torch.device("cpu", 0)


class Capturing(threading.local):
    graph = None  # The graph that this thread is capturing.


capturing = Capturing()


def refuse(what):
    raise RuntimeError(f"{what} is not permitted when stream is capturing")


def as_one_node(work):
    """Runs a double of a library's kernel, which a graph records whole."""
    if capturing.graph:
        return capturing.graph.add_node(work)
    work()


def place(tensor, memory):
    tensor.untyped_storage().memory = memory
    return tensor


def memory_of(tensor):
    """Returns "device", "pinned" or "pageable"."""
    return getattr(tensor.untyped_storage(), "memory", "device")


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def frozen(values):
    """Copies arguments as a graph holds them: a tensor by address, and a host scalar by value."""

    def freeze(tensor):
        if memory_of(tensor) == "device" or tensor.ndim:
            return tensor.detach()
        return tensor.clone()

    return tree_map_only(Tensor, freeze, values)


def waits_for_the_device(op, args, kwargs):
    """Whether the host needs a device value for the operation's result, or for its shape."""
    if op is aten.index.Tensor or (op is aten.index_put_.default and args[2].ndim):
        return any(index.dtype is torch.bool for index in tensors_in(args[1]))
    if kwargs.get("output_size") is not None:
        return False
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


class Graph(TorchDispatchMode):
    """Records torch operations and Triton launches as a CUDA graph does, and replays only those."""

    def __init__(self):
        super().__init__()
        self.names_device = False  # Whether the torch call in progress has a device argument.
        self._nodes, self._overwritten = [], []

    def capture(self, work):
        capturing.graph = self
        try:
            with PythonCalls(self), self:
                work()
        finally:
            capturing.graph = None
            while self._overwritten:  # On CUDA, captured work does not run.
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)

    def replay(self):
        for node in self._nodes:
            node()

    def add_node(self, node):
        self._nodes.append(node)

    def add_launch(self, launch, executor, args, kwargs):
        if any(memory_of(tensor) == "pageable" for tensor in tensors_in(args, kwargs)):
            refuse("a launch on host memory")
        if callable(executor.grid):
            positional = inspect.signature(executor.fn).bind_partial(*args).arguments
            executor.grid = executor.grid(positional | kwargs)
        self._nodes.append(partial(launch, executor, *frozen(args), **frozen(kwargs)))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:  # A tensor of Python values.
            return place(args[0], "pageable")
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        inputs = tensors_in(args, kwargs)
        if not self.names_device and all(memory_of(tensor) != "device" for tensor in inputs):
            return self._run_on_host(op, args, kwargs)
        if waits_for_the_device(op, args, kwargs):
            refuse(f"{op}, which reads a value back to the host,")
        if op in (aten.copy_.default, aten._to_copy.default):
            non_blocking = kwargs.get("non_blocking") or any(arg is True for arg in args)
            allowed = ("device", "pinned") if non_blocking else ("device",)
        else:
            allowed = ("device",)
        if any(tensor.ndim and memory_of(tensor) not in allowed for tensor in inputs):
            refuse(f"{op} on host memory, other than a non-blocking copy of pinned memory,")
        return self._record(op, args, kwargs)

    def _run_on_host(self, op, args, kwargs):
        """Host work happens once, during the capture, and is no part of the graph."""
        result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            if memory_of(tensor) == "device":
                place(tensor, "pageable")
        return result

    def _record(self, op, args, kwargs):
        """Runs the operation to allocate its results, which every replay then overwrites."""
        named = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        for argument in op._schema.arguments:
            if argument.is_write:
                for tensor in tensors_in(named.get(argument.name)):
                    self._overwritten.append((tensor.detach(), tensor.clone()))
        held_args, held_kwargs = frozen((args, kwargs))
        result = op(*args, **kwargs)
        outputs = frozen(tensors_in(result))

        def node():
            for output, new in zip(outputs, tensors_in(op(*held_args, **held_kwargs)), strict=True):
                if output.data_ptr() != new.data_ptr():
                    output.copy_(new)

        self._nodes.append(node)
        return result


class PythonCalls(TorchFunctionMode):
    """Sees the transfers in a capture that, between CPU tensors, never reach torch's dispatcher."""

    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = [x for x in (*args, kwargs.get("device")) if isinstance(x, torch.device | str)]
        reads = function in (Tensor.cpu, Tensor.numpy, Tensor.tolist, Tensor.__array__)
        if (reads or (function is Tensor.to and "cpu" in devices)) and (
            memory_of(args[0]) == "device"
        ):
            refuse("reading a value back to the host")
        self._graph.names_device = any(isinstance(x, torch.device) for x in devices)
        if self._graph.names_device and function in (torch.tensor, torch.as_tensor):
            refuse("a copy of Python values to the device")
        return function(*args, **kwargs)


class Event:
    """Its work happens as late as CUDA would allow: when something first waits for it."""

    def __init__(self, *work):
        self._work = list(work)

    def synchronize(self):
        if capturing.graph:
            refuse("waiting for an event")
        while self._work:
            self._work.pop()()

    wait = synchronize


class HostGpu(device.Gpu):
    def __init__(self, index=0, share=1.0):
        self.device, self.name = DEVICE, "the host"
        self.capability, self.processors = (9, 0), 1

    def pinned(self, *shape, dtype):
        return place(torch.empty(shape, dtype=dtype, device="cpu"), "pinned")

    def event(self):
        return Event()

    def copy_stream(self):
        return contextlib.nullcontext()

    def copy_in(self, pinned):
        copy = torch.zeros_like(pinned)
        return copy, Event(lambda: copy.copy_(pinned))

    def capture(self, work):
        work()
        graph = Graph()
        graph.capture(work)
        return graph.replay

    def free_memory_during(self, work):
        work()
        return 1 << 20


def mend_narrow_floats(monkeypatch):
    """The interpreter holds bfloat16 and FP8 as integers. It multiplies matrices of them as such,
    and rounds to them wrongly, so torch converts in its place."""
    import triton.language as tl
    from triton.runtime import interpreter

    narrow = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}

    def convert(data, source, target, rounding, real=interpreter._convert_float):
        if source.name in narrow and target.is_fp32():
            values = torch.tensor(np.ascontiguousarray(data)).view(narrow[source.name][0])
            return values.float().numpy().reshape(data.shape)
        if source.is_fp32() and target.name in narrow:
            dtype, bits = narrow[target.name]
            return torch.tensor(np.ascontiguousarray(data)).to(dtype).view(bits).numpy()
        return real(data, source, target, rounding)

    def dot(builder, a, b, *others, real=interpreter.InterpreterBuilder.create_dot):
        return real(builder, *(builder.cast_impl(x, tl.float32) for x in (a, b)), *others)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def stand_in(monkeypatch):
    from triton.runtime import interpreter
    from triton.runtime.interpreter import GridExecutor

    from triptych.runners.backends.cuda import flashinfer_decode, kernels, self_check

    def launch(executor, *args, real=GridExecutor.__call__, **kwargs):
        if capturing.graph:
            return capturing.graph.add_launch(launch, executor, args, kwargs)
        with lock:  # The interpreter keeps a launch's state in globals.
            patched.clear()
            return real(executor, *args, **kwargs)

    def patch_language(fn, real=interpreter._patch_lang):
        """Every call of the likes of tl.sum would patch all of Triton anew. Once a launch does."""
        if fn.__module__ not in patched:
            patched.add(fn.__module__)
            return real(fn)

    def from_numpy(array, real=torch.from_numpy):
        return place(real(array), "pageable")

    lock, patched = threading.Lock(), set()
    monkeypatch.setattr(interpreter, "_patch_lang", patch_language)
    monkeypatch.setattr(GridExecutor, "__call__", launch)
    monkeypatch.setattr(torch, "from_numpy", from_numpy)
    monkeypatch.setattr(device, "open_gpu", HostGpu)
    monkeypatch.setattr(flashinfer_decode, "WORKSPACE_BYTES", 8 << 20)
    # The interpreter takes seconds over a replica's checks, so only their own tests run them.
    monkeypatch.setattr(self_check, "checked_kernels", kernels.GpuKernels)
    # Outside debug mode, the interpreter works out every sum's overflow and then ignores it.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    mend_narrow_floats(monkeypatch)
    gpu_libraries.install_torch_doubles(monkeypatch)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if not ON_GPU:
        pytest.importorskip("triton", reason="Triton is for Linux")
        stand_in(monkeypatch)
    return device.open_gpu()
