"""Reads tensors from a checkpoint one at a time, so that a role and a rank load only their own."""

import copy
from collections.abc import Callable, Mapping, Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from triptych.runners.backends.interface import (
    Activation,
    Kernels,
    LoraWeights,
    ModuleSlice,
    Norm,
    PackedLinear,
    Projection,
)
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.loading.lora import unpack_lora
from triptych.runners.loading.quantized_formats import as_index, read_fp8, read_gptq
from triptych.runners.loading.quantized_weight import QuantizedWeight, concat_weights
from triptych.runners.loading.shard import UNSHARDED, Shard

# Names parted by spaces; or each name with the rows to take of it.
Modules = str | Mapping[str, Sequence[int]]

ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
}


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise SetupError(f"the activation {name!r} is not supported")
    return ACTIVATIONS[name]


class WeightLoader:
    """The files stay mapped while this object or a tensor from `read` lives."""

    def __init__(self, family: WeightLayout, kernels: Kernels, shard: Shard = UNSHARDED) -> None:
        self.kernels, self.shard, self._prefix = kernels, shard, ""
        self._quantization = family.quantization
        self._files: dict[str, tuple[safe_open, str]] = {}
        self.names_read: set[str] = set()
        for path in family.checkpoint.weight_files():
            try:
                file = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise SetupError(f"cannot read {path}: {error}") from None
            names = file.keys()
            self._files |= {family.rename(name): (file, name) for name in names}

    def at(self, module: str) -> "WeightLoader":
        """The same weights, with names counted from this module."""
        inner = copy.copy(self)
        inner._prefix += f"{module}."
        return inner

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._files

    def has_linear(self, module: str) -> bool:
        return f"{module}.weight" in self or f"{module}.qweight" in self

    def read(self, name: str) -> Tensor:
        if name not in self:
            raise SetupError(f"the checkpoint has no tensor {self._prefix}{name}")
        self.names_read.add(self._prefix + name)
        file, saved = self._files[self._prefix + name]
        tensor: Tensor = file.get_tensor(saved)
        return tensor

    def keep(self, name: str) -> Tensor:
        """A copy on the device, in the checkpoint's own type."""
        return self.read(name).to(self.kernels.device, copy=True)

    def floats(self, name: str) -> Tensor:
        return self.read(name).to(self.kernels.device, torch.float32, copy=True)

    def gate(self, name: str) -> float:
        return float(self.read(name).float().tanh())

    def norm(self, module: str, epsilon: float, offset: float = 0.0) -> Norm:
        shift = self.floats(f"{module}.bias") if f"{module}.bias" in self else None
        return Norm(self.floats(f"{module}.weight") + offset, epsilon, shift)

    def linear(
        self,
        modules: Modules,
        norm: Norm | None = None,
        activation: Activation = Activation.NONE,
        columns: range | None = None,
        sensitive: bool = False,
    ) -> PackedLinear:
        return self.kernels.pack(self.projection(modules, norm, activation, columns, sensitive))

    def projection(
        self,
        modules: Modules,
        norm: Norm | None = None,
        activation: Activation = Activation.NONE,
        columns: range | None = None,
        sensitive: bool = False,
    ) -> Projection:
        """Joins linear modules that read the same input into one.

        With `columns`, the ranks' results add up to the whole, so only the first has the bias.
        """
        wanted = dict.fromkeys(modules.split()) if isinstance(modules, str) else modules
        matrices, biases, parts = [], [], []
        for module, rows in wanted.items():
            outputs, inputs = self._shape(module)
            part = ModuleSlice(
                self._prefix + module, rows or range(outputs), columns or range(inputs)
            )
            parts.append(part)
            matrices.append(self._matrix(module, part.rows, part.columns))
            biased = f"{module}.bias" in self and not part.columns.start
            biases.append(self.read(f"{module}.bias")[as_index(part.rows)] if biased else None)
        bias = None
        if any(own is not None for own in biases):
            filled = zip(biases, parts, strict=True)
            bias = torch.cat(
                [torch.zeros(len(p.rows)) if b is None else b.float() for b, p in filled]
            )
        return Projection(concat_weights(matrices), bias, norm, activation, sensitive, parts)

    def _shape(self, module: str) -> tuple[int, int]:
        if f"{module}.qweight" not in self:
            weight = self.read(f"{module}.weight")
            return len(weight), weight[0].numel()
        if not self._quantization.bits:
            raise SetupError(f"{self._prefix}{module} is packed, but the config does not say how")
        words, outputs = self.read(f"{module}.qweight").shape
        return outputs, words * 32 // self._quantization.bits

    def _matrix(self, module: str, rows: Sequence[int], columns: range) -> Tensor | QuantizedWeight:
        if f"{module}.qweight" in self:
            names = (
                n
                for n in ("qweight", "qzeros", "scales", "g_idx")
                if n != "g_idx" or f"{module}.{n}" in self
            )
            tensors = {name: self.read(f"{module}.{name}") for name in names}
            return read_gptq(self._quantization, tensors, rows, columns)
        name = f"{module}.weight"
        return self.read_slice(name, lambda whole: whole.flatten(1), rows, columns)

    def read_slice(
        self, name: str, view: Callable[[Tensor], Tensor], rows: Sequence[int], columns: range
    ) -> Tensor | QuantizedWeight:
        """Some of the matrix that `view` makes of a tensor, and likewise of its FP8 scales."""
        matrix = view(self.read(name))
        if matrix.dtype != torch.float8_e4m3fn:
            return matrix[as_index(rows), as_index(columns)]
        if not self._quantization.block[0]:
            raise SetupError(f"{self._prefix}{name} is FP8, but the config gives no block size")
        scales = view(self.read(f"{name}_scale_inv"))
        return read_fp8(self._quantization, matrix, scales, rows, columns)


def read_lora_weights(part: bytes) -> LoraWeights:
    types = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    changes = {}
    for name, module in unpack_lora(part).items():
        down, up = (
            torch.frombuffer(bytearray(t["data"]), dtype=types[t["dtype"]]).view(t["shape"]).float()
            for t in (module["down"], module["up"])
        )
        changes[name] = down, up * module["scale"]
    return changes
