import os
import subprocess
import sys

import pytest
import torch

from support import operations
from support.hardware import ON_GPU
from support.processes import ROOT
from triptych.runners.backends.torch.eager import EagerKernels

# numpy has no bfloat16, so the interpreter has none.
TOLERANCES = {"float32": 1e-4, "float16": 2e-2} | ({"bfloat16": 0.15} if ON_GPU else {})
SHARED_BYTES = 99 << 10  # The least that any GPU of capability 8.0 or later gives a block.


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", operations.CASES)
def test_matches_torch(gpu, name, precision):
    from triptych.runners.backends.cuda.kernels import GpuKernels

    expected, within = operations.run(name, EagerKernels(1)), TOLERANCES[precision]
    result = operations.run(name, GpuKernels(gpu, precision))
    torch.testing.assert_close(result, expected, atol=within, rtol=within)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "precision"), [(80, "float16"), (90, "bfloat16")])
def test_every_kernel_compiles_ahead_of_time(architecture, precision, tmp_path):
    from triptych.runners.backends.cuda import triton_kernels

    paths = os.pathsep.join(str(ROOT / name) for name in ("tests", "deploy/pkg"))
    own = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    command = [sys.executable, "-m", "support.ahead_of_time", str(architecture), precision]
    printed = subprocess.check_output(command, env=os.environ | own, text=True)
    lines = [line.split() for line in printed.splitlines()]
    kernels = {name for name, value in vars(triton_kernels).items() if hasattr(value, "fn")}
    assert {name for name, _, _ in lines} == kernels
    assert all(int(size) and int(shared) <= SHARED_BYTES for _, size, shared in lines)
