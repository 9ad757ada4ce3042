"""The CPU kernels alone: each weight format at several numbers of rows, and attention."""

import argparse
import time

import torch

from triptych.runners.backends.cpu.library import resolve_precision
from triptych.runners.backends.cpu.selection import open_cpu_kernels
from triptych.runners.backends.interface import Attention, Heads, Projection, allocate_kv
from triptych.runners.backends.paged_batch import PagedBatch, Segment
from triptych.runners.interface.precision import Precision
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight
from triptych.services.runtime.machine import usable_cores

INPUTS, OUTPUTS, COPIES = 2048, 4096, 12  # Together, too many weights for any cache.
PACKED = {"GPTQ int4": QuantFormat.INT4, "GPTQ int8": QuantFormat.INT8, "FP8": QuantFormat.FP8}


def best_seconds(program, rows):
    times = []
    while len(times) < 3 or sum(times) < 0.3:
        started = time.perf_counter()
        program.run(rows)
        times.append(time.perf_counter() - started)
    return min(times)


def weight(name):
    if name not in PACKED:
        return torch.randn(OUTPUTS, INPUTS).bfloat16()
    codes = torch.randint(16, (OUTPUTS, INPUTS), dtype=torch.uint8) + 32 * (name == "FP8")
    scales, groups = torch.rand(OUTPUTS, INPUTS // 128), torch.arange(INPUTS) // 128
    return QuantizedWeight.of(PACKED[name], codes.byte(), scales, scales * 0, groups)


def linear(name):
    precision = resolve_precision(Precision.AUTO) if name in PACKED else name
    kernels = open_cpu_kernels(usable_cores(), precision)
    x, out, program = torch.randn(128, INPUTS), torch.zeros(128, OUTPUTS), kernels.program()
    projection = Projection(weight(name))
    for _ in range(COPIES):
        program.linear(x, kernels.pack(projection), out)
    weights = INPUTS * OUTPUTS * COPIES / 1e9
    rates = [2 * rows * weights / best_seconds(program, rows) for rows in (1, 4, 16, 128)]
    print(f"{name:10}", *(f"{rate:6.1f}" for rate in rates), flush=True)


def attention(precision):
    kernels = open_cpu_kernels(usable_cores(), precision, for_tower=True)
    heads = Heads(12, 12, 64)
    rows = 1024
    batch, pages = PagedBatch(rows, 64), allocate_kv(kernels, 64, 1, 12, 64)[:, 0]
    batch.fill([Segment(0, rows, range(64), range(rows))])
    program, op = kernels.program(), Attention(heads, batch, pages)
    program.attention(torch.randn(rows, op.width), op, torch.zeros(rows, 12 * 64))
    rate = 4 * rows * rows * 12 * 64 / 1e9 / best_seconds(program, rows)
    print(f"a tower's attention in {precision}: {rate:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "formats", nargs="*", default=["float32", "bfloat16", "int16", "int8", "int4", *PACKED]
    )
    print("GFLOP/s at 1, 4, 16 and 128 rows")
    for name in parser.parse_args().formats:
        linear(name)
    for precision in ("float32", resolve_precision(Precision.AUTO)):
        attention(precision)


if __name__ == "__main__":
    main()
