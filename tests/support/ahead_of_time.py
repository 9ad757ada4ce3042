"""Compiles each Triton launch of the self-check for one architecture, with no GPU.

Prints a line for each: the kernel, the bytes of its binary, and its bytes of shared memory.
Arguments are specialised as a launch does it, since alignment changes how loads are pipelined.
"""

# ruff: noqa: E402

import sys

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

# Before any kernel is defined. Importing support.hardware would otherwise choose the interpreter.
triton.knobs.runtime.interpret = False

from support import gpu_libraries
from support.gpus import HostGpu
from triptych.runners.backends.cuda import self_check
from triptych.runners.backends.cuda.choices import Kernel
from triptych.runners.backends.cuda.kernels import GpuKernels
from triptych.runners.backends.interface import Heads
from triptych.runners.backends.sample_operations import SampleOperations
from triptych.runners.loading.quantized_weight import QuantFormat

compiled = set()


def compile_instead(kernel, *arguments, grid, warmup, **named):
    backend = make_backend(target := GPUTarget("cuda", int(sys.argv[1]), 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = bind(*arguments, **named)
    if (key := repr((kernel.__name__, specialization, options))) not in compiled:
        compiled.add(key)
        options, *source = kernel._pack_args(backend, named, bound, specialization, options)
        binary = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        print(kernel.__name__, len(binary.asm["cubin"]), binary.metadata.shared, flush=True)


def main(architecture, precision):
    gpu = HostGpu()
    gpu.capability = divmod(int(architecture), 10)
    kernels = GpuKernels(gpu, precision)
    for kernel in Kernel:
        if kernel not in kernels.choices.unavailable:
            kernels.choices.approve = lambda asked, _, kernel=kernel: asked is kernel
            self_check.samples(SampleOperations(kernels, self_check.capture_graph), kernel, None)
    for dim in (256, 512):  # Gemma's, which need the most shared memory.
        SampleOperations(kernels).attention(Heads(8, 1, dim), extras=True)
    wide = SampleOperations(GpuKernels(gpu, "float32"))
    wide.attention(Heads(8, 1, 512), extras=True)
    wide.linear(40, (QuantFormat.INT8, 128), shape=self_check.ALIGNED)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    HostGpu.capture = lambda gpu, work: (work(), work)[1]
    with pytest.MonkeyPatch.context() as patch:
        gpu_libraries.install_torch_doubles(patch)
        gpu_libraries.install_extras(patch)
        main(*sys.argv[1:])
