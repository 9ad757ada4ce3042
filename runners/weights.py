"""Reads tensors from a checkpoint one at a time, so that a role loads only its own."""

from collections.abc import Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.errors import SetupError
from triptych.runners.kernels.interface import Activation, Norm, Projection


class Weights:
    """The files stay mapped while this object or a tensor from `read` lives."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._files: dict[str, safe_open] = {}
        self.names_read: set[str] = set()
        for path in checkpoint.weight_files():
            try:
                file = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise SetupError(f"cannot read {path}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str) -> Tensor:
        if name not in self:
            raise SetupError(f"the checkpoint has no tensor {name}")
        self.names_read.add(name)
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def floats(self, name: str) -> Tensor:
        return self.read(name).to(torch.float32, copy=True)

    def norm(self, module: str, epsilon: float) -> Norm:
        shift = self.floats(f"{module}.bias") if f"{module}.bias" in self else None
        return Norm(self.floats(f"{module}.weight"), epsilon, shift)

    def projection(
        self,
        modules: Sequence[str],
        norm: Norm | None = None,
        activation: Activation = Activation.NONE,
    ) -> Projection:
        """Joins linear modules that read the same input into one."""
        weight = torch.cat([self.read(f"{module}.weight").flatten(1) for module in modules])
        bias = None
        if f"{modules[0]}.bias" in self:
            bias = torch.cat([self.floats(f"{module}.bias") for module in modules])
        return Projection(weight, bias, norm, activation)
