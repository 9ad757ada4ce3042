"""Encoders for Neuron: a tower traced for its one shape of unit, or the pixels for Mllama."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from triptych.runners.encoder import EncoderRunner
from triptych.runners.errors import SetupError
from triptych.runners.kernels import eager
from triptych.runners.kernels.interface import Norm, Packed
from triptych.runners.kernels.paged import Segment
from triptych.runners.layers.tower import Block, Pass, Pixels
from triptych.runners.models.family import Family
from triptych.runners.models.mllama import Canvas
from triptych.runners.neuron import sdk


class FunctionalPass(Pass):
    """For one unit, with no pages or buffers, so that a compiler sees plain arithmetic."""

    def linear(self, x: Tensor, weight: Packed, add: Tensor | None = None) -> Tensor:
        assert isinstance(weight, eager.EagerProjection)
        y = eager.project(x.to(self.kernels.dtype), weight)
        return y if add is None else y + add.to(y.dtype)

    def normalise(self, x: Tensor, norm: Norm) -> Tensor:
        return eager.normalise(x, norm).to(self.kernels.dtype)

    def blocks(
        self,
        hidden: Tensor,
        blocks: Sequence[Block],
        segments: Sequence[Segment],
        rotation: Tensor | None = None,
        windows: Sequence[Segment] = (),
    ) -> Tensor:
        for block in blocks:
            q, k, v = (
                self.linear(hidden, block.qkv)
                .view(len(hidden), 3, -1, block.heads.dim)
                .permute(1, 2, 0, 3)
            )
            weights = (q @ k.transpose(1, 2) * block.heads.dim**-0.5).float().softmax(-1)
            attended = (weights.to(v.dtype) @ v).transpose(0, 1).flatten(1)
            hidden = self.linear(attended, block.out, hidden)
            hidden = self.linear(self.linear(hidden, block.up), block.down, hidden)
        return hidden


class NeuronEncoderRunner(EncoderRunner):
    """One unit at a time."""

    def __init__(self, family: Family, precision: str) -> None:
        kernels = eager.EagerKernels(1)
        kernels.dtype = getattr(torch, precision)
        super().__init__(family, kernels, budget=1)

    def _load(self, family: Family) -> None:
        self._encode: Callable[[Tensor], Tensor]
        if isinstance(canvas := family.vision, Canvas):
            self._encode = lambda unit: _tiles(unit, canvas)
            return

        def make() -> torch.nn.Module:
            """The weights become the module's buffers, which the tracer moves to the device."""
            super(NeuronEncoderRunner, self)._load(family)
            run = FunctionalPass(self.kernels, None, {})
            module: torch.nn.Module = make_fx(
                lambda unit: self._tower.encode([unit], run)[0].float()
            )(example)
            del self._tower
            return module

        example, facts = (
            torch.zeros(self._encoding.usual_shape),
            (self._encoding.version, self.kernels.dtype),
        )
        traced = sdk.load_traced(family, facts, make, example)
        self._encode = lambda unit: traced(unit.float())

    def adapt(self, part: bytes) -> object:
        raise SetupError("a Neuron encoder cannot apply an adapter")

    def run_tower(self, units: Sequence[Tensor], adapter: object) -> list[Tensor]:
        return list(map(self._encode, units))


def _tiles(unit: Tensor, canvas: Canvas) -> Tensor:
    """[tiles, 3, tile, tile], normalised, with zeros for the tiles that it lacks."""
    tile, pixels = canvas.tile, Pixels(canvas.processor, torch.device("cpu")).normalise(unit)
    grid = (
        pixels.view(unit.shape[0] // tile, tile, -1, tile, 3).permute(0, 2, 4, 1, 3).flatten(0, 1)
    )
    return functional.pad(grid, (0, 0, 0, 0, 0, 0, 0, canvas.tiles - len(grid)))
