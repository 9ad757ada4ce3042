"""Linear modules that read one input, but whose weights are packed too differently to be fused."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from triptych.runners.backends.interface import Activation, Kernels, PackedLinear, Program, Scale

# Buffers by place, rows and width. Layers share them, since one ends before the next begins.
Scratch = MutableMapping[tuple[int, int, int], Tensor]

# The activations that can be split, each with the one that its first part applies by itself.
# SiLU is not among the kernels' activations, so `record` applies it.
FIRST_PART_ACTIVATIONS = {
    Activation.NONE: Activation.NONE,
    Activation.SWIGLU: Activation.NONE,
    Activation.GEGLU: Activation.GELU,
    Activation.GEGLU_TANH: Activation.GELU_TANH,
}


@dataclass(frozen=True)
class SplitLinear:
    """A PackedLinear that takes one product for each part. Every Program's `linear` accepts it.

    Without an activation, the parts' results lie side by side. With one, the first gates the other.
    """

    parts: Sequence[PackedLinear]
    activation: Activation
    kernels: Kernels
    scratch: Scratch

    @property
    def outputs(self) -> int:
        return self.parts[0].outputs if self.activation else sum(p.outputs for p in self.parts)

    def record(self, program: Program, x: Tensor, out: Tensor, add: Tensor | None) -> None:
        assert add is None, "only a single module's result is ever added to a residual"
        results = []
        for place, part in enumerate(self.parts):
            if (result := self.scratch.get(key := (place, len(out), part.outputs))) is None:
                result = self.scratch[key] = self.kernels.buffer(len(out), part.outputs)
            program.linear(x, part, result)
            results.append(result)
        if self.activation is Activation.NONE:
            program.concat(results, out)
            return
        gate, value = results
        if self.activation is Activation.SWIGLU:
            program.scale(value, Scale(gate=gate, sigmoid=True), value)
        program.scale(value, Scale(gate=gate), out)
