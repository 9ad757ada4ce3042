"""Launches the elementwise Triton kernels on tensors, with their grids and block sizes."""

import torch
import triton
from torch import Tensor

from triptych.runners.backends.cuda.triton_kernels import elementwise
from triptych.runners.backends.interface import Activation, Norm

FUNCTIONS = {
    Activation.SWIGLU: "silu",
    Activation.GELU: "gelu",
    Activation.GEGLU: "gelu",
    Activation.GELU_TANH: "gelu_tanh",
    Activation.GEGLU_TANH: "gelu_tanh",
    Activation.QUICK_GELU: "quick_gelu",
}


def block_size(size: int) -> int:
    """Rounds up to a block size. Triton's matrix product takes none under 16."""
    return max(16, 1 << (size - 1).bit_length())


def _warps(block: int) -> int:
    return min(16, max(1, block // 256))


def normalize(x: Tensor, norm: Norm, out: Tensor) -> Tensor:
    width = x.shape[1]
    block = block_size(x.shape[1])
    elementwise.normalize[(len(x),)](
        x, norm.gain, norm.shift, out, norm.epsilon, width, block, num_warps=_warps(block)
    )
    return out


def activate(x: Tensor, activation: Activation, out: Tensor | None = None) -> Tensor:
    """Applies any activation but NONE, gate and all, in one pass."""
    gated = int(activation.is_gated)
    width = x.shape[1] // (1 + gated)
    out = x.new_empty(len(x), width) if out is None else out
    grid = len(x), triton.cdiv(width, 1024)
    elementwise.activate[grid](x, out, width, FUNCTIONS[activation], gated, 1024)
    return out


def quantize_fp8(x: Tensor, groups: int, padded: int) -> tuple[Tensor, Tensor]:
    """Returns E4M3 codes of [padded, width], and their scales of [groups, padded]."""
    width = x.shape[1]
    block = block_size(x.shape[1] // groups)
    codes = x.new_empty(padded, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(groups, padded, dtype=torch.float32)
    elementwise.quantize_fp8[padded, groups](
        x, codes, scales, len(x), width, width // groups, block, num_warps=_warps(block)
    )
    return codes, scales
