"""Compiles each Triton launch of the operations for one architecture, with no GPU.

Prints a line for each: the kernel, the bytes of its binary, and its bytes of shared memory.
"""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from support import operations
from support.gpus import HostGpu
from triptych.runners.backends.cuda.kernels import GpuKernels


def compile_instead(kernel, *arguments, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    values = kernel.signature.bind(*arguments, **named).arguments
    fixed = {p.name: v for p in kernel.params if (v := values[p.name]) is None or p.is_constexpr}
    types = {n: "constexpr" if n in fixed else mangle_type(v) for n, v in values.items()}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    binary = triton.compile(ASTSource(kernel, types, fixed), target, options)
    print(kernel.__name__, len(binary.asm["cubin"]), binary.metadata.shared)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    for name in operations.CASES:
        operations.run(name, GpuKernels(HostGpu(), sys.argv[2]))
