"""Loads a checkpoint's modules onto a back end, so that a role and a rank hold only their own."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from triptych.runners.backends import interface as backend
from triptych.runners.backends.interface import Activation, Kernels, Norm, PackedLinear, Projection
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.loading.lora import unpack_lora
from triptych.runners.loading.quantized_weight import concat_weights
from triptych.runners.loading.shard import UNSHARDED, MatrixSlice, Shard
from triptych.runners.loading.tensor_reader import TensorReader

# Linear modules by name, each with its shape, or with the slice of it that this rank loads.
Modules = Mapping[str, tuple[int, ...] | MatrixSlice]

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


class WeightLoader(TensorReader):
    """Turns checked tensors into the norms and packed linear modules that `kernels` run."""

    def __init__(self, family: WeightLayout, kernels: Kernels, shard: Shard = UNSHARDED) -> None:
        super().__init__(family)
        self.kernels, self.shard = kernels, shard

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Copies a tensor to the device, in the checkpoint's own type."""
        return self.read(name, *shape).to(self.kernels.device, copy=True)

    def float32(self, name: str, *shape: int) -> Tensor:
        """Copies a tensor to the device, in float32."""
        return self.read(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def tanh_gate(self, name: str) -> float:
        return float(self.read(name, 1).float().tanh())

    def norm(self, module: str, width: int, epsilon: float, offset: float = 0.0) -> Norm:
        shift = self.float32(f"{module}.bias", width) if f"{module}.bias" in self else None
        return Norm(self.float32(f"{module}.weight", width) + offset, epsilon, shift)

    def linear(
        self, modules: Modules, norm: Norm | None = None, activation: Activation = Activation.NONE
    ) -> PackedLinear:
        return self.kernels.pack(self.projection(modules, norm, activation))

    def sensitive_linear(
        self, module: str, *shape: int, activation: Activation = Activation.NONE
    ) -> PackedLinear:
        """Loads a whole linear module or convolution that stays in float32 under int8 and int4."""
        projection = self.projection({module: shape}, None, activation)
        return self.kernels.pack(replace(projection, least_bits=32))

    def projection(
        self, modules: Modules, norm: Norm | None = None, activation: Activation = Activation.NONE
    ) -> Projection:
        """Fuses linear modules that read the same input into one."""
        matrices, biases, parts, has_bias = [], [], [], False
        for module, wanted in modules.items():
            part = wanted if isinstance(wanted, MatrixSlice) else MatrixSlice.whole(wanted)
            parts.append(backend.ModuleSlice(self._prefix + module, part.rows, part.columns))
            matrices.append(self.read_weight(module, part))
            bias = self.read_bias(module, part)
            biases.append(torch.zeros(len(part.rows)) if bias is None else bias)
            has_bias |= bias is not None
        bias = torch.cat(biases) if has_bias else None
        return Projection(concat_weights(matrices), bias, norm, activation, parts=parts)


def read_lora_weights(part: bytes) -> backend.LoraWeights:
    """Unpacks one role's part of an adapter, with each scale folded into its `up` matrix."""
    types = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    changes = {}
    for name, module in unpack_lora(part).items():
        down, up = (
            torch.frombuffer(bytearray(t["data"]), dtype=types[t["dtype"]]).view(t["shape"]).float()
            for t in (module["down"], module["up"])
        )
        changes[name] = down, up * module["scale"]
    return changes
