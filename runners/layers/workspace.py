"""The buffers that a decoder's sublayers share, and the memory that outlasts a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from triptych.runners.kernels.interface import Kernels, Program, Scale
from triptych.runners.kernels.paged import PagedBatch, PagedKv


@dataclass(frozen=True)
class Caches:
    kv: PagedKv
    batch: PagedBatch
    cross_batch: PagedBatch  # Its tables count the pages of `kv.cross_pages`.
    states: Tensor  # [slots, recurrent layers, values]


class Workspace:
    def __init__(
        self,
        kernels: Kernels,
        rows: int,
        width: int,
        caches: Caches,
        add_up: Callable[[Tensor], object] | None = None,
        leads: bool = True,
    ) -> None:
        """`add_up` sums a tensor over the ranks, in place. One of them `leads`."""
        self.kernels, self.rows, self.caches = kernels, rows, caches
        self._add_up, self.leads = add_up, leads
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self.inputs: dict[str, Tensor] = {}  # What the model's state fills before a step.
        self.hidden = self.input("hidden", width)

    def buffer(self, name: str, width: int) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self.kernels.buffer(self.rows, width)
        return self._buffers[name, width]

    def input(self, name: str, width: int) -> Tensor:
        return self.inputs.setdefault(name, self.buffer(name, width))

    def add_to_hidden(
        self, program: Program, x: Tensor, weight: Any, scale: Scale | None = None
    ) -> None:
        """For a weight of which each rank has some columns."""
        hidden, residual = self.hidden, self.hidden if self.leads else None
        if scale is None:
            program.linear(x, weight, hidden, add=residual)
        else:
            program.linear(x, weight, update := self.buffer("update", hidden.shape[1]))
            program.scale(update, scale, hidden, add=residual)
        self.add_up_hidden(program)

    def add_up_hidden(self, program: Program) -> None:
        if add_up := self._add_up:
            program.call(lambda rows: add_up(self.hidden[:rows]))
