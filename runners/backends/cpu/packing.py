"""Rearranges weights into the panels that the native linear kernel reads."""

import ctypes
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

from triptych.runners.backends.memory import Arena
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight


class Format(IntEnum):
    """How weights or KV are stored and multiplied. It must match the enum in csrc/panels.h."""

    FLOAT32 = 0
    WIDENED_BFLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    INT4 = 4
    INT16 = 5


# The inputs are padded to a multiple of a format's group.
GROUP_INPUTS = {Format.FLOAT32: 16, Format.BFLOAT16: 32, Format.INT16: 64}
FP8 = torch.float8_e4m3fn
FP8_FACTOR = 256  # load_fp8 in csrc/quantized.h gives each value divided by this.
LONGEST_GROUP = 32760  # A group of this Euclidean length suits Int16, and so does each value in it.


@dataclass(frozen=True)
class QuantizedPanels:
    """A quantized weight as csrc/quantized.h reads it."""

    kind: QuantFormat
    codes: Tensor
    tables: Tensor
    groups: Tensor
    units: Tensor | None
    order: Tensor | None

    def stored_in(self, arena: Arena) -> "QuantizedPanels":
        codes, tables, groups = map(arena.store, (self.codes, self.tables, self.groups))
        units = None if self.units is None else arena.store(self.units)
        return QuantizedPanels(self.kind, codes, tables, groups, units, self.order)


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
    panels = pad_to(panels, -1, GROUP_INPUTS[Format.FLOAT32])
    narrow = panels.bfloat16()
    if narrow is panels or torch.equal(narrow.to(panels.dtype), panels):
        return Format.WIDENED_BFLOAT16, narrow.permute(0, 3, 2, 1)
    return Format.FLOAT32, panels.float().permute(0, 3, 1, 2)


def pack_bfloat16(panels: Tensor) -> tuple[Format, Tensor]:
    padded = pad_to(panels.bfloat16(), -1, GROUP_INPUTS[Format.BFLOAT16])
    pairs = torch.unflatten(padded, -1, (-1, 2))
    return Format.BFLOAT16, pairs.permute(0, 3, 1, 2, 4)


def pack_integers(
    panels: Tensor, format_: Format, library: ctypes.CDLL, pool: int, threads: int
) -> tuple[Format, Tensor]:
    """Quantises to an integer format, on the library's pool of threads."""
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
    weight: QuantizedWeight, format_: Format, lanes: int, gated: bool
) -> QuantizedPanels:
    """Arranges a weight's codes so that the kernel can widen them into this format."""
    order = None
    if format_ is Format.INT16 and (weight.groups.diff() < 0).any():
        # GPTQ's activation order scatters a group's inputs. The kernel gathers each row instead.
        order = weight.groups.argsort(stable=True).int()
        values = weight.values().index_select(1, order)
        groups = weight.groups[order]
        weight = QuantizedWeight.of(weight.kind, values, weight.scales, weight.zeros, groups)
    group = GROUP_INPUTS[format_]
    # Padding meets inputs of zero, so any group's table will do for it.
    groups = torch.cat([weight.groups, weight.groups[-1].repeat(-len(weight.groups) % group)])
    runs = groups.view(-1, group)
    units = None
    if format_ is Format.INT16 and _gives_integers(weight, runs):
        codes, scales = _integer_codes(weight, lanes, gated)
    else:
        codes = pad_to(to_panels(weight.values(), lanes, gated), -1, group).permute(0, 3, 1, 2)
        if weight.kind is QuantFormat.INT4:
            codes = codes[:, :, 0] | codes[:, :, 1] << 4
        scales = weight.scales * FP8_FACTOR if weight.kind is QuantFormat.FP8 else weight.scales
        if format_ is Format.INT16:
            units = _units(weight, runs)
            scales = scales / units
            units = to_panels(units, lanes, gated)
    tables = torch.stack([to_panels(x, lanes, gated) for x in (scales, weight.zeros)], 1)
    return QuantizedPanels(weight.kind, codes, tables.permute(0, 4, 1, 2, 3), groups, units, order)


def _gives_integers(weight: QuantizedWeight, runs: Tensor) -> bool:
    """Whether each of Int16's groups, a row of `runs`, has one scale and a whole, small zero."""
    has_one_scale = torch.equal(runs.amin(1), runs.amax(1))
    return has_one_scale and torch.equal(weight.zeros, weight.zeros.round().clamp(0, 256))


def _integer_codes(weight: QuantizedWeight, lanes: int, gated: bool) -> tuple[Tensor, Tensor]:
    """Returns the codes that write_integers in csrc/quantized.h reads, and their scales."""
    values = weight.values()
    scales = weight.scales
    if weight.kind is QuantFormat.FP8:
        # The kernel rounds numbers below 1 to eighths. So each row is first raised, exactly, by the
        # power of two that brings its largest number near the largest that there is.
        peaks = (values & 0x7F).amax(1, keepdim=True).clamp(min=1).view(FP8).float()
        factors = (torch.finfo(FP8).max / peaks).log2().floor().exp2()
        raised = factors[:, 0] > 1
        values = values.clone()
        numbers = values[raised].view(FP8).float() * factors[raised]
        values[raised] = numbers.to(FP8).view(torch.uint8)
        scales = scales / (8 * factors)
    panels = pad_to(to_panels(values, lanes, gated), -1, GROUP_INPUTS[Format.INT16])
    codes = panels.reshape(len(panels), 2, 2, lanes // 2, -1, 2).permute(0, 4, 2, 1, 3, 5)
    if weight.kind is QuantFormat.INT4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return codes, scales


def _units(weight: QuantizedWeight, runs: Tensor) -> Tensor:
    """Returns for each output, as [outputs, 1], a unit in which all its groups fit Int16."""
    lengths = []
    for first in range(0, len(weight.codes), 64):  # So few rows' floats stay in the cache.
        dense = pad_to(weight.dense(slice(first, first + 64)), -1, runs.shape[1])
        lengths.append(torch.linalg.vector_norm(dense.view(-1, *runs.shape), dim=2).amax(1))
    return (torch.cat(lengths) / LONGEST_GROUP).clamp(min=1e-30)[:, None]
