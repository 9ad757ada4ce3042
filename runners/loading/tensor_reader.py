"""Reads a checkpoint's tensors one at a time, and holds each to the shape in the config."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading import quantized_formats
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.loading.quantized_formats import as_index
from triptych.runners.loading.quantized_weight import QuantizedWeight
from triptych.runners.loading.shard import MatrixSlice

log = logging.getLogger(__name__)

Weight = Tensor | QuantizedWeight


class TensorReader:
    """A checkpoint's tensors by name. Every read states the shape that the config implies.

    The files stay mapped while this object or a tensor from `read` lives.
    """

    def __init__(self, layout: WeightLayout) -> None:
        self._quantization, self._prefix = layout.quantization, ""
        self._files: dict[str, tuple[safe_open, str]] = {}
        self.names_read: set[str] = set()
        for path in layout.checkpoint.weight_files():
            try:
                file = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise SetupError(f"cannot read {path}: {error}") from None
            names = file.keys()
            self._files |= {layout.rename(name): (file, name) for name in names}

    def at(self, module: str) -> Self:
        """Returns a reader of the same tensors, whose names are relative to `module`."""
        inner = copy.copy(self)
        inner._prefix += f"{module}."
        return inner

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
        return f"{module}.weight" in self or f"{module}.qweight" in self

    def _open(self, name: str) -> tuple[Tensor, str]:
        """Returns a tensor unchecked, and its name in the file."""
        if name not in self:
            raise SetupError(f"the checkpoint has no tensor {self._prefix}{name}")
        self.names_read.add(self._prefix + name)
        file, saved_name = self._files[self._prefix + name]
        return file.get_tensor(saved_name), saved_name

    def read(self, name: str, *shape: int) -> Tensor:
        """Returns a whole tensor on the host. Raises SetupError unless it has this shape."""
        tensor, saved_name = self._open(name)
        if (found := tuple(tensor.shape)) != shape:
            raise SetupError(f"{saved_name} has the shape {found}, but the config implies {shape}")
        return tensor

    def read_bias(self, module: str, part: MatrixSlice) -> Tensor | None:
        """Returns a slice's bias. Row-parallel results are summed, so only the first has one."""
        if f"{module}.bias" not in self or part.columns.start:
            return None
        return self.read(f"{module}.bias", part.shape[0])[as_index(part.rows)].float()

    def read_weight(self, module: str, part: MatrixSlice) -> Weight:
        """Returns a slice of a linear module's weight, which may be plain, GPTQ or FP8."""
        if f"{module}.qweight" not in self:
            return self._read_slice(f"{module}.weight", part, self.read)
        if not self._quantization.bits:
            raise SetupError(f"{self._prefix}{module} is packed, but the config does not say how")
        shapes = quantized_formats.gptq_shapes(self._quantization, *part.shape)
        if f"{module}.g_idx" not in self:
            del shapes["g_idx"]
        tensors = {name: self.read(f"{module}.{name}", *shape) for name, shape in shapes.items()}
        return quantized_formats.read_gptq(self._quantization, tensors, part)

    def read_fused_expert(self, name: str, part: MatrixSlice, index: int, experts: int) -> Weight:
        """Returns a slice of one expert's `gate_up_proj` or `down_proj`, which stack all experts.

        transformers saves them as [expert, output, input], and Qwen as [expert, input, output].
        """
        up, down = (self._open(stack)[0].shape for stack in ("gate_up_proj", "down_proj"))
        transposed = up[1:2] == down[2:]  # Both are the hidden size only in Qwen's order.

        def read_expert(name: str, *shape: int) -> Tensor:
            matrix = self.read(name, experts, *(shape[::-1] if transposed else shape))[index]
            return matrix.T if transposed else matrix

        return self._read_slice(name, part, read_expert)

    def _read_slice(self, name: str, part: MatrixSlice, read: Callable[..., Tensor]) -> Weight:
        matrix, block = read(name, *part.shape).flatten(1), self._quantization.block
        if matrix.dtype != torch.float8_e4m3fn:
            return matrix[as_index(part.rows), as_index(part.columns)]
        if not block[0]:
            raise SetupError(f"{self._prefix}{name} is FP8, but the config gives no block size")
        blocks = (-(-size // side) for size, side in zip(matrix.shape, block, strict=True))
        return quantized_formats.read_fp8(block, matrix, read(f"{name}_scale_inv", *blocks), part)
