"""Encoders for Neuron: a tower traced for its one shape of unit."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from triptych.runners.backends.interface import Norm, PackedLinear
from triptych.runners.backends.neuron import sdk
from triptych.runners.backends.neuron.support import NO_PICTURES
from triptych.runners.backends.paged_batch import Segment
from triptych.runners.backends.torch import eager
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.errors import SetupError
from triptych.runners.layers.tower import EncoderBlock, EncoderPass


class FunctionalPass(EncoderPass):
    """Encodes one unit with no pages or buffers, so that a compiler sees plain arithmetic."""

    def linear(self, x: Tensor, weight: PackedLinear, add: Tensor | None = None) -> Tensor:
        assert isinstance(weight, eager.EagerProjection)
        y = eager.project(x.to(self.kernels.dtype), weight)
        return y if add is None else y + add.to(y.dtype)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return eager.normalize(x, norm).to(self.kernels.dtype)

    def blocks(
        self,
        hidden: Tensor,
        blocks: Sequence[EncoderBlock],
        segments: Sequence[Segment],
        rotation: Tensor | None = None,
        windows: Sequence[Segment] = (),
    ) -> Tensor:
        for block in blocks:
            qkv = self.linear(hidden, block.qkv).view(len(hidden), 3, -1, block.heads.dim)
            q, k, v = qkv.permute(1, 2, 0, 3)
            weights = (q @ k.transpose(1, 2) * block.heads.dim**-0.5).float().softmax(-1)
            attended = (weights.to(v.dtype) @ v).transpose(0, 1).flatten(1)
            hidden = self.linear(attended, block.out, hidden)
            hidden = self.linear(self.linear(hidden, block.up), block.down, hidden)
        return hidden


class NeuronEncoderRunner(EncoderRunner):
    """Encodes one unit at a time on Neuron."""

    def __init__(self, family: ModelFamily, precision: str) -> None:
        kernels = eager.EagerKernels(1)
        kernels.dtype = getattr(torch, precision)
        super().__init__(family, kernels, budget=1)

    def _load(self, family: ModelFamily) -> None:
        def make() -> torch.nn.Module:
            """The weights become the module's buffers, which the tracer moves to the device."""
            super(NeuronEncoderRunner, self)._load(family)
            run = FunctionalPass(self.kernels, None, {})
            trace = make_fx(lambda unit: self._tower.encode([unit], run)[0].float())
            module: torch.nn.Module = trace(example)
            del self._tower
            return module

        example = torch.zeros(self._spec.typical_shape)
        traced = sdk.load_traced(family, (self._spec.version, self.kernels.dtype), make, example)
        self._encode: Callable[[Tensor], Tensor] = lambda unit: traced(unit.float())

    def lora_bytes(self, part: bytes) -> int:
        raise SetupError("a Neuron encoder cannot apply an adapter")

    def run_tower(self, units: Sequence[Tensor], adapter: object) -> list[Tensor]:
        return list(map(self._encode, units))


class RefusingEncoderRunner(NeuronEncoderRunner):
    """Stands in for Mllama's encoder, which a gateway waits for, and refuses every picture."""

    refusal = NO_PICTURES

    def _load(self, family: ModelFamily) -> None:
        """There is no tower."""

    def measure(self) -> float:
        return 0.0
