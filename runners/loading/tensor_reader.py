"""Reads a checkpoint's tensors one at a time, and holds each to the shape in the config."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.loading.quantized_formats import as_index, read_packed
from triptych.runners.loading.quantized_weight import QuantizedWeight
from triptych.runners.loading.shard import MatrixSlice

log = logging.getLogger(__name__)

Weight = Tensor | QuantizedWeight


class TensorReader:
    """A checkpoint's tensors by name. Every read states the shape that the config implies.

    The files stay mapped while this object or a tensor from `read` lives.
    """

    def __init__(self, layout: WeightLayout) -> None:
        self._quantization = layout.quantization
        self._prefix = ""
        self._files: dict[str, tuple[safe_open, str]] = {}
        self.names_read: set[str] = set()
        for path in layout.checkpoint.weight_files():
            try:
                file = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise SetupError(f"cannot read {path}: {error}") from None
            names = file.keys()
            self._files |= {layout.rename(name): (file, name) for name in names}
        # AWQ divides some architectures' activations by scales of their own.
        for name in self._files if self._quantization.name else ():
            if name.endswith(".scales") and not self.has_linear(name.removesuffix(".scales")):
                raise SetupError(f"scaled activations are not supported, and there is {name}")

    def at(self, module: str) -> Self:
        """Returns a reader of the same tensors, whose names are relative to `module`."""
        return self.from_root(self._prefix + module)

    def from_root(self, module: str) -> Self:
        """Like `at`, for a module's whole name."""
        inner = copy.copy(self)
        inner._prefix = f"{module}."
        return inner

    def layers(self, module: str, count: int, tapped: Sequence[int] = ()) -> list[Self]:
        """Returns a reader for each of the config's `count` layers.

        A checkpoint's further layers are left out with a warning, as transformers does. `tapped`
        lists the layers whose outputs the config uses as features.
        """
        name = self._prefix + module
        if any(index >= count for index in tapped):
            raise SetupError(f"the config taps the layers {tapped} of {name}, but gives it {count}")
        if any(tensor.startswith(f"{name}.{count}.") for tensor in self._files):
            log.warning("The checkpoint has more %s than the config's %d, unused.", name, count)
        return [self.at(f"{module}.{index}") for index in range(count)]

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._files

    def has_linear(self, module: str) -> bool:
        return f"{module}.weight" in self or self.is_packed(module)

    def is_packed(self, module: str) -> bool:
        """Says whether a module's tensors are quantized. It also takes a stack of experts."""
        if f"{module}.qweight" in self or f"{module}.weight_packed" in self:
            return True
        if (name := module if module in self else f"{module}.weight") not in self:
            return False
        file, saved_name = self._files[self._prefix + name]
        return bool(file.get_slice(saved_name).get_dtype().startswith(("F8", "I8", "U8")))

    def _open(self, name: str) -> tuple[Tensor, str]:
        """Returns a tensor unchecked, and its name in the file."""
        if name not in self:
            raise SetupError(f"the checkpoint has no tensor {self._prefix}{name}")
        self.names_read.add(self._prefix + name)
        file, saved_name = self._files[self._prefix + name]
        return file.get_tensor(saved_name), saved_name

    def read(self, name: str, *shape: int) -> Tensor:
        """Returns a whole tensor on the host. Raises SetupError unless it has this shape."""
        if name.endswith(".weight") and self.is_packed(module := name.removesuffix(".weight")):
            raise SetupError(f"{self._prefix}{module} is packed, which only linear modules may be")
        return _with_shape(*self._open(name), shape)

    def read_bias(self, module: str, part: MatrixSlice) -> Tensor | None:
        """Returns a slice's bias. Row-parallel results are summed, so only the first has one."""
        if f"{module}.bias" not in self or part.columns.start:
            return None
        return self.read(f"{module}.bias", part.shape[0])[as_index(part.rows)].float()

    def read_weight(self, module: str, part: MatrixSlice) -> Weight:
        """Returns a slice of a linear module's weight, which stays packed if it is."""
        return self._read_slice(module, _Module(self, f"{module}."), part)

    def read_fused_expert(self, name: str, part: MatrixSlice, index: int, experts: int) -> Weight:
        """Returns a slice of one expert's `gate_up_proj` or `down_proj`, which stack all experts.

        transformers saves them as [expert, output, input], and Qwen as [expert, input, output].
        """
        up, down = (self._open(stack)[0].shape for stack in ("gate_up_proj", "down_proj"))
        transposed = up[1:2] == down[2:]  # Both are the hidden size only in Qwen's order.
        return self._read_slice(name, _FusedExpert(self, name, index, experts, transposed), part)

    def _read_slice(self, module: str, tensors: "_Module", part: MatrixSlice) -> Weight:
        if self.is_packed(module):
            scheme = self._quantization.scheme_of_packed(self._prefix + module)
            return read_packed(scheme, tensors, part)
        matrix = tensors.read("weight", part.shape).flatten(1)
        return matrix[as_index(part.rows), as_index(part.columns)]


@dataclass(frozen=True)
class _Module:
    """Implements ModuleTensors for the tensors whose names start with `stem`."""

    reader: TensorReader
    stem: str

    def _name(self, name: str) -> str:
        return self.stem + name

    def __contains__(self, name: str) -> bool:
        return self._name(name) in self.reader

    def read(self, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        tensor, saved_name = self.reader._open(self._name(name))
        if shape == (1, 1) and tensor.numel() == 1:  # A tensor's one scale may have any axes.
            tensor = tensor.view(shape)
        else:
            tensor = self._own_part(tensor, saved_name, shape)
        if not (tensor.dtype in dtypes if dtypes else tensor.is_floating_point()):
            implied = dtypes[0] if dtypes else "floats"
            raise SetupError(f"{saved_name} is {tensor.dtype}, but the config implies {implied}")
        return tensor

    def _own_part(self, tensor: Tensor, saved_name: str, shape: tuple[int, ...]) -> Tensor:
        return _with_shape(tensor, saved_name, shape)


@dataclass(frozen=True)
class _FusedExpert(_Module):
    """One expert's part of the stack that is named `stem`, and of its scales."""

    index: int
    experts: int
    transposed: bool

    def _name(self, name: str) -> str:
        modelopt = f"{self.stem}_{name}"  # Such as down_proj_weight_scale.
        return modelopt if modelopt in self.reader else self.stem + name.removeprefix("weight")

    def _own_part(self, tensor: Tensor, saved_name: str, shape: tuple[int, ...]) -> Tensor:
        stacked = self.experts, *(shape[::-1] if self.transposed else shape)
        matrix = _with_shape(tensor, saved_name, stacked)[self.index]
        return matrix.T if self.transposed else matrix


def _with_shape(tensor: Tensor, saved_name: str, shape: tuple[int, ...]) -> Tensor:
    if (found := tuple(tensor.shape)) != shape:
        raise SetupError(f"{saved_name} has the shape {found}, but the config implies {shape}")
    return tensor
