"""The kernels that a GPU can choose among, and which of them this GPU and precision allow."""

import os
from collections.abc import Callable, Hashable
from enum import StrEnum
from importlib.util import find_spec

import torch

from triptych.runners.backends.cuda.device import Gpu
from triptych.runners.interface.errors import SetupError

DISABLE_VARIABLE = "TRIPTYCH_DISABLE_KERNELS"


class Kernel(StrEnum):
    """A kernel, or a few that only run together, by the name that users see."""

    # Each of these is the last resort for its operation.
    LINEAR = "linear"
    LORA = "triton-lora"
    PAGED_ATTENTION = "triton-attention"
    PACKED = "triton-packed"
    EXPERTS = "triton-experts"
    RECURRENT_DELTA = "triton-delta"
    # Each of these has a fall-back.
    FLASH_ATTENTION = "torch-attention"
    FLASHINFER = "flashinfer"
    INT4 = "torch-int4"
    FP8 = "torch-fp8"
    FP8_BLOCKS = "torch-fp8-blocks"
    GROUPED = "torch-experts"
    FP8_GROUPED = "torch-fp8-experts"
    FLA = "flash-linear-attention"
    CHUNKED_DELTA = "torch-delta"


def _optional_kernels(gpu: Gpu, dtype: torch.dtype) -> dict[Kernel, dict[str, bool]]:
    """Returns what each kernel with a fall-back needs, and whether that is there."""
    half = {"bfloat16 or float16": dtype != torch.float32}
    bfloat16 = {"bfloat16": dtype == torch.bfloat16}
    hopper = bfloat16 | {"compute capability 9.0": gpu.capability[0] == 9}
    return {
        Kernel.FLASH_ATTENTION: half,
        Kernel.FLASHINFER: half | {"the flashinfer extra": bool(find_spec("flashinfer"))},
        Kernel.INT4: bfloat16,
        Kernel.FP8: bfloat16 | {"compute capability 8.9": gpu.capability >= (8, 9)},
        Kernel.FP8_BLOCKS: hopper,
        # On other GPUs, torch reads the experts' edges back to the host, which no graph can.
        Kernel.GROUPED: bfloat16 | {"compute capability 9 or 10": gpu.capability[0] in (9, 10)},
        Kernel.FP8_GROUPED: hopper,
        Kernel.FLA: half | {"the fla extra": bool(find_spec("fla"))},
        Kernel.CHUNKED_DELTA: {},
    }


class KernelChoices:
    """Says whether to use a kernel. An operation asks as it is packed or recorded."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self.gpu = gpu
        self.dtype = dtype
        optional = _optional_kernels(gpu, dtype)
        self.optional = set(optional)
        self.unavailable = {  # Each with the reason.
            kernel: f"needs {' and '.join(lacking)}"
            for kernel, needs in optional.items()
            if (lacking := [need for need, is_there in needs.items() if not is_there])
        }
        for name in os.environ.get(DISABLE_VARIABLE, "").replace(",", " ").split():
            if name not in optional:
                raise SetupError(f"{DISABLE_VARIABLE} takes {', '.join(optional)}; not {name!r}")
            self.unavailable[Kernel(name)] = f"is in {DISABLE_VARIABLE}"
        # The self-check puts its own here. It raises SetupError if a last resort fails.
        self.approve: Callable[[Kernel, Hashable], bool] = lambda kernel, shape: True

    def use(self, kernel: Kernel, shape: Hashable = None) -> bool:
        """`shape` has the sizes of the heads, for a kernel that is compiled for those."""
        return kernel not in self.unavailable and self.approve(kernel, shape)
