"""What a CUDA graph freezes and what a capture refuses. The stand-in must do as CUDA does."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from support.hardware import ON_GPU
from triptych.runners.backends.interface import Norm


@pytest.fixture
def kernels(gpu):
    from triptych.runners.backends.cuda.kernels import GpuKernels

    return GpuKernels(gpu, "float32")


def test_a_replay_reads_device_memory_anew_and_runs_no_python(gpu, kernels):
    x, total, calls = kernels.buffer(2), kernels.buffer(2), []
    replay = gpu.capture(lambda: calls.append(total.add_((x + 1).flip(0))))
    assert total.tolist() == [1, 1], "the warm-up computes, and the capture does not"
    x[0] = 5
    replay()
    assert (total.tolist(), len(calls)) == ([2, 7], 2)


FREEZES = {
    "a Python scalar": lambda kernels, out, host: out.add_(host.number),
    "a slice bound": lambda kernels, out, host: out[: host.number].add_(1),
    "a host scalar tensor": lambda kernels, out, host: out.add_(host.tensor[0]),
    "an upload": lambda kernels, out, host: out.add_(kernels.upload(host.tensor)),
    "a tensor's address": lambda kernels, out, host: out.add_(host.buffer),
}


@pytest.mark.parametrize("name", FREEZES)
def test_a_graph_that_froze_a_host_value_gives_the_stale_result(gpu, kernels, name):
    out, tensor = kernels.buffer(2), torch.from_numpy(np.ones(2, np.float32))
    host = SimpleNamespace(number=1, tensor=tensor, buffer=kernels.buffer(2) + 1)

    def work():
        FREEZES[name](kernels, out.zero_(), host)

    replay = gpu.capture(work)
    stale = out.tolist()
    host.number, host.tensor[:], host.buffer = 2, 2, host.buffer + 1
    work()
    assert out.tolist() != stale
    replay()
    assert out.tolist() == stale


def test_a_launch_keeps_its_grid_and_its_scalars(gpu, kernels):
    from triptych.runners.backends.cuda import launches

    x, out, gain = kernels.buffer(2, 16), kernels.buffer(2, 16), kernels.buffer(16) + 1
    rows, epsilon = 1, 3.0
    replay = gpu.capture(lambda: launches.normalize(x[:rows], Norm(gain, epsilon), out))
    rows, epsilon = 2, 0.0
    x.fill_(1)
    replay()
    assert out[:, 0].tolist() == pytest.approx([0.5, 0])


def test_a_replay_reads_pinned_memory_anew(gpu, kernels):
    pinned, out = gpu.pinned(2, dtype=torch.float32).zero_(), kernels.buffer(2)
    replay = gpu.capture(lambda: out.copy_(pinned, non_blocking=True))
    pinned.fill_(3)
    replay()
    assert out.tolist() == [3, 3]


REFUSED = {
    "item": lambda gpu, x: x[0].item(),
    "a branch": lambda gpu, x: bool(x.any()),
    "tolist": lambda gpu, x: x.tolist(),
    "cpu": lambda gpu, x: x.cpu(),
    "to the cpu": lambda gpu, x: x.to("cpu"),
    "nonzero": lambda gpu, x: x.nonzero(),
    "a boolean mask": lambda gpu, x: x[x > 0],
    "a list as an index": lambda gpu, x: x[[0, 1]],
    "a pageable copy": lambda gpu, x: torch.ones(2).to(gpu.device, non_blocking=True),
    "a blocking copy": lambda gpu, x: gpu.pinned(2, dtype=x.dtype).copy_(x),
    "Python values": lambda gpu, x: torch.tensor([1, 2], device=gpu.device),
    "an event": lambda gpu, x: gpu.event().synchronize(),
}


@pytest.mark.skipif(ON_GPU, reason="a failed capture may leave CUDA unusable for later tests")
@pytest.mark.parametrize("name", REFUSED)
def test_a_capture_refuses_to_wait_for_the_device(gpu, kernels, name):
    x = kernels.buffer(2)
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        gpu.capture(lambda: REFUSED[name](gpu, x))
