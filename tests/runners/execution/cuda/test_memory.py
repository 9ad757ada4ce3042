"""GPU memory must come free at once. Python's collector cannot see it run out, and never visits
what a replica made as it started."""

import gc
import weakref

import pytest
import torch

from triptych.runners.backends.interface import Attention, Heads, allocate_kv
from triptych.runners.backends.paged_batch import PagedBatch
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.interface.runner import RunnerConfig
from triptych.runners.layers import tower
from triptych.runners.models.registry import open_model


@pytest.fixture
def kernels(gpu, monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    from triptych.runners.backends.cuda.kernels import GpuKernels

    # The interpreter's copies to and from the host make cycles of their own, and need not be made.
    monkeypatch.setattr(GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs))
    monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)
    gc.disable()
    yield GpuKernels(gpu, "float32")
    gc.enable()


def watch(monkeypatch, owner, method):
    """Returns a list that gets a weak reference to the memory of each of the method's results."""
    real = getattr(owner, method)
    references = []

    def watched(*args, **kwargs):
        tensor = real(*args, **kwargs)
        references.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(owner, method, watched)
    return references


def alive(references):
    assert references
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("on_gpu", [True, False], ids=["gpu", "plain torch"])
def test_a_pass_through_a_tower_frees_its_buffers(kernels, on_gpu, family_model, monkeypatch):
    kernels = kernels if on_gpu else EagerKernels(1)
    runner = EncoderRunner(open_model(str(family_model("llava")[0])), kernels)
    monkeypatch.setattr(tower, "KEPT_VALUES", 0)  # These two make the tiny pass count as large.
    monkeypatch.setattr(tower, "SHORT_ROWS", 0)
    buffers = watch(monkeypatch, kernels, "buffer")
    runner.measure()
    assert alive(buffers) == 0


def test_the_profiling_run_frees_its_buffers(gpu, kernels, text_model, monkeypatch):
    from triptych.runners.execution.cuda import lm_runner

    class Profiled(Exception):
        pass

    def free_memory_during(work):
        buffers = watch(monkeypatch, kernels, "buffer")
        work()
        raise Profiled(alive(buffers))

    monkeypatch.setattr(gpu, "free_memory_during", free_memory_during)
    monkeypatch.setattr(lm_runner, "check_sampler", lambda *_: "left out: it keeps its settings")
    with pytest.raises(Profiled, match=r"^0$"):
        lm_runner.GpuRunner(open_model(str(text_model)), kernels, RunnerConfig(1, prefill_tokens=4))


def test_a_dropped_flashinfer_plan_frees_its_workspace(gpu, kernels, monkeypatch):
    """The self-check drops one for each size of head."""
    from triptych.runners.backends.cuda import device_batch, flashinfer_decode

    batch = PagedBatch(1, 1)
    op = Attention(Heads(2, 1, 64), batch, allocate_kv(kernels, 1, 1, 1, 64)[:, 0])
    on_device = device_batch.DeviceBatch(batch, kernels)
    buffers = watch(monkeypatch, torch, "zeros")
    flashinfer_decode.FlashInferDecode(op, on_device, gpu)
    assert alive(buffers) == 0
