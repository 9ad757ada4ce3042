"""The best rates of arithmetic and of reads that torch or our kernels reach here."""

import math
from functools import partial

import torch

from benchmarks.breadth.report import READS
from benchmarks.gpu.limits import best_seconds
from triptych.runners.backends.cpu.selection import open_cpu_kernels
from triptych.runners.backends.interface import Projection

# Rows, inputs and outputs.
ARITHMETIC_SHAPES = ((768, 512, 4096), (192, 2048, 4096))
READING_SHAPE = (1, 4096, 32_768)  # Its weights take 512 MB, which no cache holds.
REPEATS = 15


def _product_seconds(threads, precision, rows, inputs, outputs):
    weight = torch.full((outputs, inputs), 1 / 3)  # No narrower type holds this value.
    x = torch.ones(rows, inputs)
    out = torch.empty(rows, outputs)
    kernels = open_cpu_kernels(threads, precision)
    program = kernels.program()
    program.linear(x, kernels.pack(Projection(weight)), out)
    ours = best_seconds(partial(program.run, rows), REPEATS)
    torch.set_num_threads(threads)
    return min(ours, best_seconds(partial(torch.mm, x, weight.T, out=out), REPEATS))


def measure_peak(threads, name):
    """Returns the billions a second of a precision's operations, or of bytes for READS."""
    if name == READS:
        _, inputs, outputs = READING_SHAPE
        return 4e-9 * inputs * outputs / _product_seconds(threads, "float32", *READING_SHAPE)
    return max(
        2e-9 * math.prod(shape) / _product_seconds(threads, name, *shape)
        for shape in ARITHMETIC_SHAPES
    )
