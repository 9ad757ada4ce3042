"""Rearranges weights into the panels that the native linear kernel reads."""

import ctypes
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight


class Format(IntEnum):
    """How weights or KV are stored and multiplied. It must match the enum in csrc/panels.h."""

    FLOAT32 = 0
    WIDENED_BFLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    INT4 = 4


def pad_to(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """Pads with zeros at the end of `dim`, which counts from the last."""
    missing = -tensor.shape[dim] % multiple
    return pad(tensor, [0, 0] * (-dim - 1) + [0, missing]) if missing else tensor


def to_panels(weight: Tensor, lanes: int, gated: bool) -> Tensor:
    """Turns [outputs, inputs] into [panels, 2, lanes, inputs]. A gate shares its value's panel."""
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


def pack_bfloat16(panels: Tensor) -> tuple[Format, Tensor]:
    pairs = torch.unflatten(pad_to(panels.bfloat16(), -1, 32), -1, (-1, 2))
    return Format.BFLOAT16, pairs.permute(0, 3, 1, 2, 4)


def pack_integers(
    panels: Tensor, format_: Format, library: ctypes.CDLL, pool: int, threads: int
) -> tuple[Format, Tensor]:
    """Quantises to INT8 or INT4, on the library's pool of threads."""
    panels = pad_to(panels, -1, library.tp_integer_group())
    groups = panels.shape[-1] // library.tp_integer_group()
    group_bytes = library.tp_integer_group_bytes(format_)
    some = 8 * threads
    packed = torch.empty(len(panels), groups, group_bytes, dtype=torch.uint8)
    # A few panels at a time, so that their float32 copy stays in cache.
    for source, target in zip(torch.split(panels, some), torch.split(packed, some), strict=True):
        floats = source.float().contiguous()
        addresses = floats.data_ptr(), target.data_ptr()
        library.tp_pack_integers(format_, *addresses, len(floats), groups, pool)
    return format_, packed


def pack_quantized(
    weight: QuantizedWeight, lanes: int, gated: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, tables and groups that csrc/quantized.h reads."""
    codes = pad_to(to_panels(weight.values(), lanes, gated), -1, 16).permute(0, 3, 1, 2)
    if weight.kind is QuantFormat.INT4:
        codes = codes[:, :, 0] | codes[:, :, 1] << 4
    tables = torch.stack([to_panels(x, lanes, gated) for x in (weight.scales, weight.zeros)], 1)
    return codes, tables.permute(0, 4, 1, 2, 3), pad_to(weight.groups, -1, 16)
