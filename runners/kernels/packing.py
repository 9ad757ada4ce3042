"""Rearranges weights into the panels that the native linear kernel reads."""

from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import pad


class Format(IntEnum):
    """Mirrors the enum in csrc/api.cpp."""

    FLOAT32 = 0
    WIDENED_BFLOAT16 = 1


def pad_to(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """Pads with zeros at the end of `dim`, which counts from the last."""
    missing = -tensor.shape[dim] % multiple
    return pad(tensor, [0, 0] * (-dim - 1) + [0, missing]) if missing else tensor


def to_panels(weight: Tensor, lanes: int, gated: bool) -> Tensor:
    """[outputs, inputs] as [panels, 2, lanes, inputs]. A gate shares a panel with its value."""
    if gated:
        halves = pad_to(torch.unflatten(weight, 0, (2, -1)), -2, lanes)
        return torch.unflatten(halves, 1, (-1, lanes)).transpose(0, 1)
    return torch.unflatten(pad_to(weight, -2, 2 * lanes), 0, (-1, 2, lanes))


def pack_float32(panels: Tensor) -> tuple[Format, Tensor]:
    """Keeps weights as bfloat16 only where that loses nothing."""
    panels = pad_to(panels, -1, 16)
    narrow = panels.bfloat16()
    if narrow is panels or torch.equal(narrow.to(panels.dtype), panels):
        return Format.WIDENED_BFLOAT16, narrow.permute(0, 3, 2, 1)
    return Format.FLOAT32, panels.float().permute(0, 3, 1, 2)
