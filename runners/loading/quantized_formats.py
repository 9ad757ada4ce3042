"""Reads some rows and columns of a packed weight, in each maker's layout, and keeps them packed."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from triptych.runners.loading.quantization import Scheme, Storage
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight
from triptych.runners.loading.shard import MatrixSlice

AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where in a word AWQ puts each of eight adjacent outputs.


class ModuleTensors(Protocol):
    """One packed module's tensors, by the last part of their names."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        """Raises SetupError unless the tensor has this shape, and one of these types or,
        if none is given, any floating type."""


def as_index(numbers: Sequence[int]) -> slice | list[int]:
    return slice(numbers.start, numbers.stop) if isinstance(numbers, range) else list(numbers)


def read_packed(scheme: Scheme, tensors: ModuleTensors, part: MatrixSlice) -> QuantizedWeight:
    read = {Storage.GPTQ: _gptq, Storage.GPTQ_V2: _gptq, Storage.AWQ: _awq}
    values, scales, zeros = read.get(scheme.storage, _weight_and_scale)(scheme, tensors, part)
    inputs = MatrixSlice.whole(part.shape).columns.stop
    groups = torch.tensor(part.columns) // (scheme.block[1] or inputs)
    for name in ("g_idx", "weight_g_idx"):  # Activation order gives each input any group.
        if name in tensors:
            groups = tensors.read(name, (inputs,), torch.int32, torch.int64)[as_index(part.columns)]
    rows = torch.tensor(part.rows) // (scheme.block[0] or part.shape[0])
    kind = QuantFormat.INT4 if scheme.bits == 4 else QuantFormat.INT8
    kind = QuantFormat.FP8 if scheme.storage is Storage.FP8 else kind
    return QuantizedWeight.of(kind, values, scales.float()[rows], zeros[rows], groups)


# Each layout returns the slice's values, a byte for each, and the whole weight's scales and zero
# points, as [blocks of outputs, blocks of inputs].
Parts = tuple[Tensor, Tensor, Tensor]


def _gptq(scheme: Scheme, tensors: ModuleTensors, part: MatrixSlice) -> Parts:
    """`qweight` packs adjacent inputs into a word, and `qzeros` adjacent outputs."""
    bits = scheme.bits
    outputs, groups = _grid(scheme, part)
    words = tensors.read("qweight", (_words(part.shape[1], bits), outputs), torch.int32)
    zeros = tensors.read("qzeros", (groups, _words(outputs, bits)), torch.int32)
    if scheme.storage is Storage.GPTQ:  # One was taken from every value of a word at once.
        zeros = zeros + (2**32 - 1) // (2**bits - 1)
    scales = tensors.read("scales", (groups, outputs))
    return _unpack_slice(words.T, bits, part), scales.T, _unpack(zeros, bits).T


def _awq(scheme: Scheme, tensors: ModuleTensors, part: MatrixSlice) -> Parts:
    """`qweight` and `qzeros` both pack adjacent outputs into a word, interleaved."""
    outputs, groups = _grid(scheme, part)
    words = tensors.read("qweight", (part.shape[1], _words(outputs, 4)), torch.int32)
    zeros = tensors.read("qzeros", (groups, _words(outputs, 4)), torch.int32)
    places = (torch.arange(0, outputs, 8)[:, None] + torch.tensor(AWQ_PLACES)).flatten()
    values = _unpack(words[as_index(part.columns)], 4).T[places[as_index(part.rows)]]
    return values, tensors.read("scales", (groups, outputs)).T, _unpack(zeros, 4).T[places]


def _weight_and_scale(scheme: Scheme, tensors: ModuleTensors, part: MatrixSlice) -> Parts:
    """FP8, and compressed-tensors' signed integers, which are moved up to start from 0."""
    bits = scheme.bits
    grid = _grid(scheme, part)
    middle = 2 ** (scheme.bits - 1)
    if scheme.storage is Storage.PACKED:  # Its words hold values that are already moved up.
        shape = part.shape[0], _words(part.shape[1], bits)
        values = _unpack_slice(tensors.read("weight_packed", shape, torch.int32), bits, part)
    else:
        dtype = torch.int8 if scheme.storage is Storage.INT8 else torch.float8_e4m3fn
        octets = tensors.read("weight", part.shape, dtype).flatten(1).view(torch.uint8)
        values = octets[as_index(part.rows), as_index(part.columns)]
        values = values ^ middle if scheme.storage is Storage.INT8 else values
    # Despite its name, a `weight_scale_inv` multiplies too.
    scale = "weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"
    scales = tensors.read(scale, grid)
    if not scheme.has_zero_point:
        return values, scales, torch.full(grid, 0 if scheme.storage is Storage.FP8 else middle)
    if scheme.storage is Storage.PACKED and scheme.block[0] == 1:
        words = tensors.read("weight_zero_point", (_words(grid[0], bits), grid[1]), torch.int32)
        return values, scales, _unpack(words.T, bits).T
    return values, scales, tensors.read("weight_zero_point", grid, torch.int8).int() + middle


def _grid(scheme: Scheme, part: MatrixSlice) -> tuple[int, int]:
    """Returns the numbers of blocks of outputs and of inputs in the whole weight."""
    sizes = part.shape[0], MatrixSlice.whole(part.shape).columns.stop
    rows, columns = (-(-n // (side or n)) for n, side in zip(sizes, scheme.block, strict=True))
    return rows, columns


def _words(values: int, bits: int) -> int:
    return -(-values * bits // 32)


def _unpack_slice(words: Tensor, bits: int, part: MatrixSlice) -> Tensor:
    """Unpacks a slice of [outputs, words of inputs]. It may start and end within a word."""
    first, skipped = divmod(part.columns.start, 32 // bits)
    values = _unpack(words[as_index(part.rows), first : _words(part.columns.stop, bits)], bits)
    return values[:, skipped : skipped + len(part.columns)]


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unpacks words into a byte for each value, along the last axis and lowest bits first."""
    flat = words.clone(memory_format=torch.contiguous_format).flatten()
    octets = flat.view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)
