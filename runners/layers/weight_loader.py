"""Loads a checkpoint's modules onto a back end, so that a role and a rank hold only their own."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from triptych.runners.backends import interface as backend
from triptych.runners.backends.interface import Activation, Kernels, Norm, PackedLinear, Projection
from triptych.runners.backends.split_linear import FIRST_PART_ACTIVATIONS, Scratch, SplitLinear
from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.layout import WeightLayout
from triptych.runners.loading.lora import unpack_lora
from triptych.runners.loading.quantized_weight import concat_weights, packing_of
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


def activation_named(name: str, known: Mapping[str, Activation] = ACTIVATIONS) -> Activation:
    if name not in known:
        raise SetupError(f"the activation {name!r} is not supported")
    return known[name]


class WeightLoader(TensorReader):
    """Turns checked tensors into the norms and packed linear modules that `kernels` run."""

    def __init__(self, family: WeightLayout, kernels: Kernels, shard: Shard = UNSHARDED) -> None:
        super().__init__(family)
        self.kernels = kernels
        self.shard = shard
        self._scratch: Scratch = weakref.WeakValueDictionary()  # Programs keep the buffers alive.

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
        """Loads linear modules that read the same input, fused as far as they are packed alike."""
        each = [self._module(module, wanted) for module, wanted in modules.items()]
        runs = [list(run) for _, run in itertools.groupby(each, lambda p: packing_of(p.weight))]
        if len(runs) == 1 or activation not in FIRST_PART_ACTIVATIONS:
            return self.kernels.pack(_fuse(each, norm, activation))
        parts = [self.kernels.pack(_fuse(runs[0], norm, FIRST_PART_ACTIVATIONS[activation]))]
        parts += [self.kernels.pack(_fuse(run, norm, Activation.NONE)) for run in runs[1:]]
        return SplitLinear(parts, activation, self.kernels, self._scratch)

    def sensitive_linear(
        self, module: str, *shape: int, activation: Activation = Activation.NONE
    ) -> PackedLinear:
        """Loads a whole linear module or convolution that keeps 16 bits under int8 and int4."""
        projection = self.projection({module: shape}, None, activation)
        return self.kernels.pack(replace(projection, least_bits=32))

    def projection(
        self, modules: Modules, norm: Norm | None = None, activation: Activation = Activation.NONE
    ) -> Projection:
        """Fuses linear modules that read the same input, even if that widens packed weights."""
        return _fuse([self._module(*module) for module in modules.items()], norm, activation)

    def _module(self, module: str, wanted: tuple[int, ...] | MatrixSlice) -> Projection:
        part = wanted if isinstance(wanted, MatrixSlice) else MatrixSlice.whole(wanted)
        parts = [backend.ModuleSlice(self._prefix + module, part.rows, part.columns)]
        return Projection(self.read_weight(module, part), self.read_bias(module, part), parts=parts)


def _fuse(each: Sequence[Projection], norm: Norm | None, activation: Activation) -> Projection:
    biases = [torch.zeros(p.weight.shape[0]) if p.bias is None else p.bias for p in each]
    bias = torch.cat(biases) if any(p.bias is not None for p in each) else None
    parts = [part for projection in each for part in projection.parts]
    return Projection(concat_weights([p.weight for p in each]), bias, norm, activation, parts=parts)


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
