import os
import subprocess
import sys

import pytest
import torch

from support import operations
from support.processes import ROOT
from triptych.runners.backends.torch.eager import EagerKernels

TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 0.15}
PRECISIONS = [
    "float32",
    *(pytest.param(p, marks=pytest.mark.slow) for p in ("float16", "bfloat16")),
]
SLOW = "chunked attention", "attention without a mask", "scaled moe with geglu"
NAMES = [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in operations.CASES]
SHARED_BYTES = 99 << 10  # The least that any GPU of capability 8.0 or later gives a block.


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", NAMES)
def test_matches_torch(gpu, name, precision):
    from triptych.runners.backends.cuda.kernels import GpuKernels
    from triptych.runners.backends.cuda.self_check import capture_graph

    expected, within = operations.run(name, EagerKernels(1)), TOLERANCES[precision]
    result = operations.run(name, GpuKernels(gpu, precision), capture_graph)
    torch.testing.assert_close(result, expected, atol=within, rtol=within)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("architecture", "precision"), [(80, "float16"), (90, "bfloat16")])
def test_every_kernel_compiles_ahead_of_time(architecture, precision, tmp_path):
    from triptych.runners.backends.cuda.triton_kernels import (
        attention,
        delta,
        elementwise,
        lora,
        matmul,
    )

    paths = os.pathsep.join(str(ROOT / name) for name in ("tests", "deploy/pkg"))
    own = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    command = [sys.executable, "-m", "support.ahead_of_time", str(architecture), precision]
    printed = subprocess.check_output(command, env=os.environ | own, text=True)
    lines = [line.split() for line in printed.splitlines()]
    members = (vars(module).items() for module in (attention, delta, elementwise, lora, matmul))
    kernels = {name for each in members for name, value in each if hasattr(value, "fn")}
    if architecture == 80:  # The first needs FP8, and the second bfloat16.
        kernels -= {"quantize_fp8", "dequantize_int4"}
    assert {name for name, _, _ in lines} == kernels
    assert all(int(size) and int(shared) <= SHARED_BYTES for _, size, shared in lines)
