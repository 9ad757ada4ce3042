"""The buffers that a decoder's sublayers share, and the memory that outlasts a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from triptych.runners.backends.interface import AllReduce, Kernels, Norm, Program, Scale
from triptych.runners.backends.paged_batch import PagedBatch


@dataclass(frozen=True)
class Caches:
    """One rank's KV and recurrent states, with the batches that index them in a step."""

    kv: Tensor  # From `allocate_kv`.
    batch: PagedBatch
    cross_batch: PagedBatch  # Its tables count the pages of `cross_pages`.
    states: Tensor  # [slots, recurrent layers, values]
    window_kv: Tensor  # Of the windowed layers.
    window_batch: PagedBatch

    @property
    def batches(self) -> list[PagedBatch]:
        return [self.batch, self.cross_batch, self.window_batch]

    def paged(self, windowed: bool, layer: int) -> tuple[PagedBatch, Tensor]:
        """Returns the batch and the pages of a self-attention layer, numbered among its kind."""
        if windowed:
            return self.window_batch, self.window_kv[:, layer]
        return self.batch, self.kv[:, layer]

    def cross_pages(self, layer: int) -> Tensor:
        """Returns the pages of one cross-attention layer.

        A block that holds media has its layers' pages dealt out to the cross-attention layers. So
        a table counts pages, not blocks: those of the first such layer.
        """
        return self.kv.flatten(0, 1)[layer:]


class Workspace:
    """Named activation buffers of `rows` rows each, which all layers reuse."""

    def __init__(
        self,
        kernels: Kernels,
        rows: int,
        width: int,
        caches: Caches,
        all_reduce: Callable[[Tensor], object] | None = None,
        is_leader: bool = True,
    ) -> None:
        """`all_reduce` sums a tensor over the ranks in place. Only the leader adds residuals."""
        self.kernels = kernels
        self.rows = rows
        self.caches = caches
        self._all_reduce = all_reduce
        self.is_leader = is_leader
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
        """Records a row-parallel projection of `x`, added to `hidden` and all-reduced."""
        hidden = self.hidden
        residual = self.hidden if self.is_leader else None
        if scale is None:
            program.linear(x, weight, hidden, add=residual)
        else:
            update = self.buffer("update", hidden.shape[1])
            program.linear(x, weight, update)
            program.scale(update, scale, hidden, add=residual)
        self.all_reduce(program, hidden)

    def add_normalized(self, program: Program, x: Tensor, weight: Any, norm: Norm) -> None:
        """Like `add_to_hidden`, but the projection's whole result is normalised before the sum."""
        update = self.buffer("update", self.hidden.shape[1])
        program.linear(x, weight, update)
        self.all_reduce(program, update)
        program.normalize(update, norm, update)
        program.scale(update, Scale(), self.hidden, add=self.hidden)

    def all_reduce(self, program: Program, buffer: Tensor) -> None:
        if self._all_reduce:
            program.call(AllReduce(self._all_reduce, buffer))


class Sublayer(Protocol):
    """One residual step of a decoder layer, such as attention or an MLP."""

    # True if it keeps nothing, and reads only a token's own row and what earlier sublayers kept.
    # At a model's end it then runs only for the rows that are sampled from.
    row_local: bool

    def record(self, program: Program, workspace: Workspace) -> None:
        """Records the sublayer's update of `workspace.hidden`."""
