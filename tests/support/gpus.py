"""The host in place of a GPU. Triton's interpreter runs the kernels."""

import contextlib
import threading

import pytest
import torch

from support.hardware import ON_GPU
from triptych.runners.backends.cuda import device


class Event:
    """Its work happens as late as CUDA would allow: when something first waits for it."""

    def __init__(self, *work):
        self._work = list(work)

    def synchronize(self):
        while self._work:
            self._work.pop()()

    wait = synchronize


class HostGpu(device.Gpu):
    def __init__(self, index=0, share=1.0):
        self.device, self.name = torch.device("cpu"), "the host"

    def pinned(self, *shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def event(self):
        return Event()

    def copy_stream(self):
        return contextlib.nullcontext()

    def copy_in(self, pinned):
        copy = torch.zeros_like(pinned)
        return copy, Event(lambda: copy.copy_(pinned))

    def capture(self, work):
        return work

    def free_memory_during(self, work):
        work()
        return 1 << 20


def stand_in(monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    def launch(*arguments, real=GridExecutor.__call__, **options):
        with lock:  # The interpreter keeps a launch's state in globals.
            return real(*arguments, **options)

    lock = threading.Lock()
    monkeypatch.setattr(GridExecutor, "__call__", launch)
    monkeypatch.setattr(device, "open_gpu", HostGpu)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if not ON_GPU:
        pytest.importorskip("triton", reason="Triton is for Linux")
        stand_in(monkeypatch)
    return device.open_gpu()
