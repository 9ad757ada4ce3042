"""Graphs that the first step to need them captures: with adapters, and on tensor-parallel ranks."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from support import gpus
from support.hardware import ON_GPU
from triptych.runners.backends.cuda.kernels import GpuKernels
from triptych.runners.backends.interface import ModuleSlice, Projection
from triptych.runners.execution.parallel.group import Rendezvous, TensorParallelGroup
from triptych.runners.layers.workspace import Workspace
from triptych.runners.loading.shard import Shard


def is_replayed(kernels, step):
    """A replay counts as one operation, and every program here has more."""
    before = kernels.progress()
    step()
    return kernels.progress() == before + 1


def test_one_graph_serves_adapters_that_are_loaded_after_it(gpu):
    kernels, weight = GpuKernels(gpu, "float32"), torch.randn(8, 8)
    packed = kernels.pack(Projection(weight, parts=[ModuleSlice("m", range(8), range(8))]))
    x, out, program = kernels.buffer(2, 8), kernels.buffer(2, 8), kernels.program()
    program.linear(x, packed, out)
    program.concat([out], kernels.buffer(2, 8))
    program.capture([2])
    x.copy_(inputs := torch.randn(2, 8))
    for row, rank, replayed in (0, 2, False), (1, 3, True):
        down, up, expected = torch.randn(rank, 8), torch.randn(8, rank), inputs @ weight.T
        spans = [(slice(row, row + 1), kernels.load_lora({"m": (down, up)}))]
        assert is_replayed(kernels, partial(program.run, 2, spans)) == replayed
        expected[row] += up @ down @ inputs[row]
        torch.testing.assert_close(out.cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(ON_GPU, reason="NCCL needs a process and a GPU for each rank")
def test_ranks_capture_in_step_though_only_the_leader_is_asked_to(gpu):
    rendezvous, weights = Rendezvous("127.0.0.1"), torch.randn(2, 8, 4)
    steps = [torch.randn(2, rows, 4) for rows in (3, 4, 1, 3)]

    def rank(number):
        store = Rendezvous.join(rendezvous.host, rendezvous.port)
        group = TensorParallelGroup(store, Shard(number, 2), rendezvous.host, gpu.device)

        def all_reduce(tensor):  # A graph holds NCCL's as a kernel.
            gpus.as_one_node(partial(group.all_reduce, tensor))

        kernels, replays = GpuKernels(gpu, "float32"), []
        workspace = Workspace(kernels, 20, 8, None, all_reduce, is_leader=number == 0)
        program, x = kernels.program(), workspace.buffer("x", 4)
        workspace.add_to_hidden(program, x, kernels.pack(Projection(weights[number])))
        if number == 0:
            program.capture([3, 7])
        for inputs in steps:
            rows = inputs.shape[1]
            x[:rows], workspace.hidden[:] = inputs[number], 1
            replays.append(is_replayed(kernels, partial(program.run, rows)))
            torch.testing.assert_close(workspace.hidden[:rows], 1 + (inputs @ weights.mT).sum(0))
        return replays

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(rank, range(2))) == [[False, True, False, True]] * 2
