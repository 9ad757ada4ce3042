"""Runs a GPU's kernels against plain torch on the CPU, before any request depends on them."""

import logging
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from triptych.runners.backends.cuda.choices import Kernel
from triptych.runners.backends.cuda.delta import MIN_CHUNKED_ROWS
from triptych.runners.backends.cuda.device import Gpu
from triptych.runners.backends.cuda.kernels import GpuKernels
from triptych.runners.backends.cuda.weights import MAX_INT4_ROWS
from triptych.runners.backends.interface import Activation, Heads
from triptych.runners.backends.sample_operations import SampleOperations
from triptych.runners.backends.torch.eager import EagerKernels, torch_threads
from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.request import AttentionWindow
from triptych.runners.loading.quantized_weight import QuantFormat

log = logging.getLogger(__name__)

# The most that a row may be off by, as a fraction of its length. Rounding stays well within these,
# and a misplaced key or scale does not.
TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 6e-2}
FP8_TOLERANCE = 0.15
ROUNDS_TO_FP8 = (Kernel.FP8, Kernel.FP8_BLOCKS, Kernel.FP8_GROUPED)
TYPICAL_HEADS = Heads(8, 2, 128)
TYPICAL_DELTA = (2, 4, 128, 128)
ALIGNED = 64, 256  # A weight's shape that all of torch's products take.

_checking = threading.RLock()
_failures: dict[Hashable, str | None] = {}  # A process checks each kernel once.


def samples(run: SampleOperations, kernel: Kernel, shape: Any) -> list[Tensor]:
    """Runs the operations that show whether a kernel works."""
    int4 = QuantFormat.INT4
    int8 = QuantFormat.INT8
    fp8 = QuantFormat.FP8
    heads = shape or TYPICAL_HEADS
    sliding = AttentionWindow(20)
    match kernel:
        case Kernel.LINEAR:
            return [run.linear(3, None, each, not each.is_gated) for each in Activation]
        case Kernel.LORA:
            return [run.adapters()]
        case Kernel.PAGED_ATTENTION:
            return [run.attention(heads), run.attention(heads, sliding, extras=True)]
        case Kernel.FLASH_ATTENTION:
            masks = (None, True), (sliding, True), (None, False)
            return [run.attention(heads, *mask) for mask in masks]
        case Kernel.FLASHINFER:
            return [run.attention(heads)]
        case Kernel.PACKED:
            cases = (1, (int4, 128)), (40, (int4, -32)), (3, (int8, 64)), (40, (fp8, 128))
            return [run.linear(*case, shape=ALIGNED) for case in cases]
        case Kernel.INT4:
            sizes = {1: 128, 17: -32, MAX_INT4_ROWS + 1: 64}  # Of a group, by the rows.
            return [run.linear(rows, (int4, size), shape=ALIGNED) for rows, size in sizes.items()]
        case Kernel.FP8 | Kernel.FP8_BLOCKS:
            packing = fp8, ALIGNED[1] if kernel is Kernel.FP8 else 128
            return [run.linear(rows, packing, shape=ALIGNED) for rows in (1, 37)]
        case Kernel.EXPERTS:
            return [run.fused_moe(each, sizes=(64, 32)) for each in (None, (int4, 32), (fp8, 32))]
        case Kernel.GROUPED | Kernel.FP8_GROUPED:
            return [run.fused_moe(None if kernel is Kernel.GROUPED else (fp8, 64), sizes=(64, 32))]
        case Kernel.RECURRENT_DELTA:
            return [run.delta(shape or TYPICAL_DELTA)]
        case Kernel.FLA | Kernel.CHUNKED_DELTA:
            return [run.delta(shape or TYPICAL_DELTA, MIN_CHUNKED_ROWS + 7)]


def capture_graph(program: Any, rows: int) -> None:
    program.capture([rows])


def find_failure(gpu: Gpu, precision: str, kernel: Kernel, shape: Hashable = None) -> str | None:
    """Says how a kernel fails, in or out of a graph. Returns None if it agrees with torch."""
    kernels = GpuKernels(gpu, precision)
    optional = kernels.choices.optional
    kernels.choices.approve = lambda asked, _: asked is kernel or asked not in optional
    with _checking, torch_threads(1):
        references = samples(SampleOperations(EagerKernels(1)), kernel, shape)
        try:
            outputs = samples(SampleOperations(kernels, capture_graph), kernel, shape)
            results = [output.float().cpu() for output in outputs]
        except Exception as error:  # Compilers and libraries raise all kinds.
            return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    tolerance = FP8_TOLERANCE if kernel in ROUNDS_TO_FP8 else TOLERANCES[precision]
    for result, reference in zip(results, references, strict=True):
        lengths = torch.linalg.vector_norm(reference, dim=1)
        errors = torch.linalg.vector_norm(result - reference, dim=1)
        if not (worst := float((errors / lengths.maximum(lengths.median())).max())) <= tolerance:
            return f"a result is off by {worst:.1%}, and {tolerance:.1%} is allowed"
    return None


def checked_kernels(gpu: Gpu, precision: str) -> GpuKernels:
    """Returns kernels that check each kernel as a model first asks for it, with the model's heads.

    One that fails gives way to its fall-back, with a warning. Raises SetupError if it has none.
    """
    kernels = GpuKernels(gpu, precision)

    def approve(kernel: Kernel, shape: Hashable) -> bool:
        with _checking:
            if (key := (gpu.device, precision, kernel, shape)) not in _failures:
                _failures[key] = find_failure(gpu, precision, kernel, shape)
                if _failures[key] and kernel in kernels.choices.optional:
                    message = "The kernel %s fails its check, so its fall-back is used: %s"
                    log.warning(message, kernel, _failures[key])
        if (failure := _failures[key]) and kernel not in kernels.choices.optional:
            raise SetupError(f"the kernel {kernel} fails its check on the {gpu.name}: {failure}")
        return not failure

    kernels.choices.approve = approve
    return kernels


def report(gpu: Gpu, precision: str) -> Iterator[tuple[Kernel, bool, str]]:
    """Checks every kernel that could be chosen. Yields it, whether it failed, and its verdict."""
    choices = GpuKernels(gpu, precision).choices
    for kernel in Kernel:
        if reason := choices.unavailable.get(kernel):
            yield kernel, False, f"not used: it {reason}"
        elif failure := find_failure(gpu, precision, kernel):
            outcome = "takes its fall-back" if kernel in choices.optional else "will not start"
            yield kernel, True, f"FAILED, so a replica that needs it {outcome}: {failure}"
        else:
            yield kernel, False, "ok"
