import pytest
import torch

from triptych.runners.backends.interface import Activation, Projection
from triptych.runners.backends.split_linear import SplitLinear
from triptych.runners.backends.torch.eager import activate
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight


def packed_weight(kind):
    values = torch.randint(16, (8, 16), dtype=torch.uint8)
    tables = torch.rand(8, 2) / 8, torch.full((8, 2), 8)
    return QuantizedWeight.of(kind, values, *tables, torch.arange(16) // 8)


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU])
def test_a_packed_and_a_plain_part_replay_in_a_graph(gpu, activation):
    from triptych.runners.backends.cuda.kernels import GpuKernels

    torch.manual_seed(0)
    kernels, packed = GpuKernels(gpu, "float32"), packed_weight(QuantFormat.INT4)
    plain = torch.randn(8, 16)
    parts = [kernels.pack(Projection(weight)) for weight in (packed, plain)]
    split, program = SplitLinear(parts, activation, kernels, {}), kernels.program()
    x, out = kernels.buffer(4, 16), kernels.buffer(4, split.outputs)
    program.linear(x, split, out)
    program.capture([4])
    x.copy_(torch.randn(4, 16))
    before = kernels.progress()
    program.run(3)
    assert kernels.progress() == before + 1, "a replay counts as one operation"
    expected = activate(x.cpu() @ torch.cat([packed.dense(), plain]).T, activation)
    torch.testing.assert_close(out[:3].cpu(), expected[:3], atol=1e-4, rtol=1e-4)


def test_experts_of_different_bits_are_widened_to_one_stack(gpu):
    from triptych.runners.backends.cuda.kernels import GpuKernels
    from triptych.runners.backends.cuda.weights import pack_experts

    experts = [packed_weight(kind) for kind in (QuantFormat.INT4, QuantFormat.INT8)]
    stack = pack_experts(experts, GpuKernels(gpu, "float32").choices)
    assert stack.weights.cpu().equal(torch.stack([expert.dense() for expert in experts]))
